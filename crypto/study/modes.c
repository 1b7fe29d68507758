#include "crypto/study/modes.h"

const struct mode modes[MODE_COUNT] = {
    [MODE_ECB] = {"aes-ecb", 0, GCRY_CIPHER_MODE_ECB, .needs_padding = true},
    [MODE_CBC] = {"aes-cbc", 16, GCRY_CIPHER_MODE_CBC, .needs_padding = true},
    [MODE_CFB] = {"aes-cfb", 16, GCRY_CIPHER_MODE_CFB, .needs_padding = false},
    [MODE_OFB] = {"aes-ofb", 16, GCRY_CIPHER_MODE_OFB, .needs_padding = false},
    [MODE_CTR] = {"aes-ctr", 16, GCRY_CIPHER_MODE_CTR, .needs_padding = false},
    [MODE_CCM] = {"aes-ccm", 11, GCRY_CIPHER_MODE_CCM, .has_tag = true}, /* 12 would limit messages to 16 MiB */
    [MODE_GCM] = {"aes-gcm", 12, GCRY_CIPHER_MODE_GCM, .has_tag = true},
    [MODE_EAX] = {"aes-eax", 12, GCRY_CIPHER_MODE_EAX, .has_tag = true},
    [MODE_SIV] = {"aes-siv", 12, GCRY_CIPHER_MODE_SIV, .has_tag = true},
    [MODE_OCB] = {"aes-ocb", 12, GCRY_CIPHER_MODE_OCB, .has_tag = true},
};

const char *modes_init(void) {
    const char *version = gcry_check_version(NULL);
    gcry_control(GCRYCTL_INITIALIZATION_FINISHED, 0);
    return version;
}

bool mode_set_key(struct mode_key *key, enum mode_id id, const uint8_t secret[MODE_MAX_KEY_BYTES],
                  struct error *error) {
    *key = (struct mode_key){.id = id};
    gcry_error_t status = gcry_cipher_open(&key->handle, GCRY_CIPHER_AES256, modes[id].libgcrypt_id, 0);
    if (status == 0)
        status = gcry_cipher_setkey(key->handle, secret, id == MODE_SIV ? MODE_MAX_KEY_BYTES : MODE_MAX_KEY_BYTES / 2);
    return status == 0 || error_set(error, "libgcrypt rejected %s: %s; check that the system is not in FIPS mode",
                                    modes[id].name, gcry_strerror(status));
}

void mode_clear(struct mode_key *key) {
    gcry_cipher_close(key->handle);
    key->handle = NULL;
}

static gcry_error_t set_nonce(const struct mode_key *key, const struct mode_metadata *metadata) {
    size_t length = modes[key->id].nonce_bytes;
    /* Setting a nonce does not reset these modes: SIV adds it to the tag, and EAX keeps its unused keystream. */
    gcry_error_t status = key->id == MODE_SIV || key->id == MODE_EAX ? gcry_cipher_reset(key->handle) : 0;
    if (status != 0 || length == 0 || metadata->omit_nonce)
        return status;
    return (key->id == MODE_CTR ? gcry_cipher_setctr : gcry_cipher_setiv)(key->handle, metadata->nonce, length);
}

static gcry_error_t start_message(const struct mode_key *key, const struct mode_metadata *metadata, size_t length) {
    gcry_error_t status = set_nonce(key, metadata);
    uint64_t lengths[] = {length, 0, MODE_TAG_BYTES};
    if (status == 0 && key->id == MODE_CCM)
        status = gcry_cipher_ctl(key->handle, GCRYCTL_SET_CCM_LENGTHS, lengths, sizeof lengths);
    if (status == 0 && key->id == MODE_OCB)
        status = gcry_cipher_final(key->handle);
    return status;
}

static gcry_error_t read_tag(const struct mode_key *key, struct mode_metadata *metadata) {
    return modes[key->id].has_tag ? gcry_cipher_gettag(key->handle, metadata->tag, MODE_TAG_BYTES) : 0;
}

gcry_error_t mode_seal(const struct mode_key *key, struct mode_metadata *metadata, const uint8_t *in, uint8_t *out,
                       size_t length) {
    gcry_error_t status = start_message(key, metadata, length);
    if (status == 0)
        status = gcry_cipher_encrypt(key->handle, out, length, in, length);
    return status != 0 ? status : read_tag(key, metadata);
}

gcry_error_t mode_open(const struct mode_key *key, const struct mode_metadata *metadata, const uint8_t *in,
                       uint8_t *out, size_t length) {
    gcry_error_t status = start_message(key, metadata, length);
    if (status == 0 && key->id == MODE_SIV)
        status = gcry_cipher_set_decryption_tag(key->handle, metadata->tag, MODE_TAG_BYTES);
    if (status == 0)
        status = gcry_cipher_decrypt(key->handle, out, length, in, length);
    if (status == 0 && modes[key->id].has_tag)
        status = gcry_cipher_checktag(key->handle, metadata->tag, MODE_TAG_BYTES);
    return status;
}

gcry_error_t mode_seal_streaming(const struct mode_key *key, struct mode_metadata *metadata, const uint8_t *in,
                                 uint8_t *out, size_t block_count) {
    gcry_error_t status = set_nonce(key, metadata);
    for (; status == 0 && block_count > 0; block_count--, in += MODE_BLOCK_BYTES, out += MODE_BLOCK_BYTES) {
        if (block_count == 1)
            status = gcry_cipher_final(key->handle);
        if (status == 0)
            status = gcry_cipher_encrypt(key->handle, out, MODE_BLOCK_BYTES, in, MODE_BLOCK_BYTES);
    }
    return status != 0 ? status : read_tag(key, metadata);
}
