#include "loadtest/research/ciphers/reference_libraries.h"

#include <sodium.h>

#include "crypto/suite.h"

enum {
    HEADER_BYTES = SUITE_HEADER_BYTES,
    TAG_BYTES = SUITE_TAG_BYTES,
    NONCE_BYTES = 12,
    NONCE_OFFSET = HEADER_BYTES - NONCE_BYTES
};

#ifdef HAVE_IPSEC_MB
#include <intel-ipsec-mb.h>

static IMB_MGR *imb;
static struct gcm_key_data imb_key __attribute__((aligned(64)));
static struct gcm_context_data imb_context;

static const char *imb_init(void) {
    IMB_ARCH architecture = IMB_ARCH_NONE;
    imb = alloc_mb_mgr(0);
    if (imb != NULL)
        init_mb_mgr_auto(imb, &architecture);
    return architecture == IMB_ARCH_NONE ? NULL : imb_get_version_str();
}

static bool imb_seal(const uint8_t *key, uint8_t *record, const uint8_t *plaintext, size_t length) {
    IMB_AES256_GCM_PRE(imb, key, &imb_key);
    IMB_AES256_GCM_ENC(imb, &imb_key, &imb_context, record + HEADER_BYTES, plaintext, length, record + NONCE_OFFSET,
                       record, HEADER_BYTES, record + HEADER_BYTES + length, TAG_BYTES);
    return true;
}

static bool imb_open(const uint8_t *key, const uint8_t *record, uint8_t *plaintext, size_t length) {
    uint8_t tag[TAG_BYTES];
    IMB_AES256_GCM_PRE(imb, key, &imb_key);
    IMB_AES256_GCM_DEC(imb, &imb_key, &imb_context, plaintext, record + HEADER_BYTES, length, record + NONCE_OFFSET,
                       record, HEADER_BYTES, tag, TAG_BYTES);
    return crypto_verify_16(tag, record + HEADER_BYTES + length) == 0;
}
#define IPSEC_MB_CALLS imb_init, imb_seal, imb_open
#else
#define IPSEC_MB_CALLS NULL, NULL, NULL
#endif

#ifdef HAVE_OPENSSL
#include <openssl/evp.h>

static EVP_CIPHER_CTX *evp; /* the cipher is set once, and the key for each record */

static const char *evp_init(void) {
    evp = EVP_CIPHER_CTX_new();
    bool ok = evp != NULL && EVP_EncryptInit_ex2(evp, EVP_aes_256_gcm(), NULL, NULL, NULL);
    return ok ? OpenSSL_version(OPENSSL_VERSION_STRING) : NULL;
}

static bool evp_seal(const uint8_t *key, uint8_t *record, const uint8_t *plaintext, size_t length) {
    uint8_t *tag = record + HEADER_BYTES + length;
    int written;
    return EVP_EncryptInit_ex2(evp, NULL, key, record + NONCE_OFFSET, NULL) &&
           EVP_EncryptUpdate(evp, NULL, &written, record, HEADER_BYTES) &&
           EVP_EncryptUpdate(evp, record + HEADER_BYTES, &written, plaintext, (int)length) &&
           EVP_EncryptFinal_ex(evp, tag, &written) &&
           EVP_CIPHER_CTX_ctrl(evp, EVP_CTRL_AEAD_GET_TAG, TAG_BYTES, tag) > 0;
}

static bool evp_open(const uint8_t *key, const uint8_t *record, uint8_t *plaintext, size_t length) {
    int written;
    return EVP_DecryptInit_ex2(evp, NULL, key, record + NONCE_OFFSET, NULL) &&
           EVP_DecryptUpdate(evp, NULL, &written, record, HEADER_BYTES) &&
           EVP_DecryptUpdate(evp, plaintext, &written, record + HEADER_BYTES, (int)length) &&
           EVP_CIPHER_CTX_ctrl(evp, EVP_CTRL_AEAD_SET_TAG, TAG_BYTES, (void *)(record + HEADER_BYTES + length)) > 0 &&
           EVP_DecryptFinal_ex(evp, plaintext + length, &written) > 0;
}
#define OPENSSL_CALLS evp_init, evp_seal, evp_open
#else
#define OPENSSL_CALLS NULL, NULL, NULL
#endif

static const char *libsodium_gcm_init(void) {
    return crypto_aead_aes256gcm_is_available() ? sodium_version_string() : NULL;
}

static bool libsodium_gcm_seal(const uint8_t *key, uint8_t *record, const uint8_t *plaintext, size_t length) {
    return crypto_aead_aes256gcm_encrypt(record + HEADER_BYTES, NULL, plaintext, length, record, HEADER_BYTES, NULL,
                                         record + NONCE_OFFSET, key) == 0;
}

static bool libsodium_gcm_open(const uint8_t *key, const uint8_t *record, uint8_t *plaintext, size_t length) {
    return crypto_aead_aes256gcm_decrypt(plaintext, NULL, NULL, record + HEADER_BYTES, length + TAG_BYTES, record,
                                         HEADER_BYTES, record + NONCE_OFFSET, key) == 0;
}

const struct reference_library reference_libraries[REFERENCE_LIBRARY_COUNT] = {
    {"ipsec-mb-aes-256-gcm", "intel-ipsec-mb", "libipsec-mb-dev", IPSEC_MB_CALLS},
    {"openssl-aes-256-gcm", "OpenSSL", "libssl-dev", OPENSSL_CALLS},
    {"libsodium-aes-256-gcm", "libsodium", "libsodium-dev", libsodium_gcm_init, libsodium_gcm_seal, libsodium_gcm_open},
};
