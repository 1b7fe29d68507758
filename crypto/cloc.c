#include "crypto/cloc.h"

#include "crypto/kernel.h"
#include "crypto/tag_check.h"

/* A block as four 32-bit words. Words are combined only by XOR, so their byte order does not matter. */
typedef uint32_t block __attribute__((vector_size(AES_BLOCK_BYTES)));

static block tweak_f1(block x) {
    return (block){x[0] ^ x[2], x[1] ^ x[3], x[0] ^ x[1] ^ x[2], x[1] ^ x[2] ^ x[3]};
}

/* The paper's tweak functions f2 and g2. Applied twice it is g1, and four times, h. */
static block tweak_step(block x) {
    return (block){x[1], x[2], x[3], x[0] ^ x[1]};
}

/* Applies f1 if the last block is full, and f2 if it is partial. */
static block tweak_last(block x, size_t last_block_bytes) {
    return last_block_bytes == AES_BLOCK_BYTES ? tweak_f1(x) : tweak_step(x);
}

/* Loads `bytes` bytes, at most one block, from `source`. Pads a partial block with CLOC_TOP_BIT and zeros. */
static block load_padded(const uint8_t *source, size_t bytes) {
    block x = {0};
    if (bytes == AES_BLOCK_BYTES) {
        memcpy(&x, source, sizeof x);
        return x;
    }
    if (bytes > 0)
        memcpy(&x, source, bytes);
    ((uint8_t *)&x)[bytes] = CLOC_TOP_BIT;
    return x;
}

static block get_top_bit_mask(void) {
    return load_padded(NULL, 0);
}

static void encrypt_blocks(const struct aes_key *aes, block blocks[KERNEL_PARALLEL_BLOCKS]) {
    aes->kernel->encrypt(aes->schedule, aes->rounds, (uint8_t (*)[AES_BLOCK_BYTES])blocks);
}

/* Computes the paper's V from the nonce and associated data. It branches only on public values. */
static block hash_nonce_and_associated(const struct aes_key *aes, const struct aead_message *message) {
    size_t block_bytes = MIN(message->associated_data_bytes, AES_BLOCK_BYTES);
    block first = load_padded(message->associated_data, block_bytes);
    block state[KERNEL_PARALLEL_BLOCKS] = {first & ~get_top_bit_mask()};
    encrypt_blocks(aes, state);
    if ((first & get_top_bit_mask())[0] != 0)
        state[0] = tweak_step(tweak_step(tweak_step(tweak_step(state[0]))));
    for (size_t offset = block_bytes; offset < message->associated_data_bytes; offset += block_bytes) {
        block_bytes = MIN(message->associated_data_bytes - offset, AES_BLOCK_BYTES);
        state[0] ^= load_padded(message->associated_data + offset, block_bytes);
        encrypt_blocks(aes, state);
    }
    return tweak_last(state[0] ^ load_padded(message->nonce, message->nonce_bytes), block_bytes);
}

/* Encrypts `message`, or decrypts it if `opening`, and returns the untruncated tag. The keystream and tag chains share
 * each cipher call. */
static block crypt_message(const struct aes_key *aes, const struct aead_message *message, bool opening) {
    enum { KEYSTREAM, TAG };
    block start = hash_nonce_and_associated(aes, message);
    block chains[KERNEL_PARALLEL_BLOCKS] = {[KEYSTREAM] = start, [TAG] = tweak_step(start)};
    if (message->bytes == 0)
        chains[TAG] = tweak_step(chains[TAG]);
    encrypt_blocks(aes, chains);

    for (size_t offset = 0; offset < message->bytes; offset += AES_BLOCK_BYTES) {
        size_t block_bytes = MIN(message->bytes - offset, AES_BLOCK_BYTES);
        block in = load_padded(message->in + offset, block_bytes);
        block out = in ^ chains[KEYSTREAM];
        block ciphertext = opening ? in : load_padded((const uint8_t *)&out, block_bytes);
        memcpy(message->out + offset, &out, block_bytes);
        chains[KEYSTREAM] = ciphertext | get_top_bit_mask();
        chains[TAG] ^= ciphertext;
        if (offset + block_bytes == message->bytes)
            chains[TAG] = tweak_last(chains[TAG], block_bytes);
        encrypt_blocks(aes, chains);
    }
    return chains[TAG];
}

static bool has_valid_lengths(const struct aead_message *message) {
    return message->nonce_bytes >= 1 && message->nonce_bytes <= CLOC_MAX_NONCE_BYTES &&
           aead_is_tag_length_valid(message);
}

enum aead_result cloc_seal(const struct aes_key *aes, const struct aead_message *message) {
    if (!has_valid_lengths(message))
        return AEAD_BAD_LENGTH;
    block tag = crypt_message(aes, message, false);
    memcpy(message->tag, &tag, message->tag_bytes);
    return AEAD_OK;
}

enum aead_result cloc_open(const struct aes_key *aes, const struct aead_message *message) {
    if (!has_valid_lengths(message))
        return AEAD_BAD_LENGTH;
    block tag = crypt_message(aes, message, true);
    bool valid = tag_verify((const uint8_t *)&tag, message->tag, message->tag_bytes, message->out, message->bytes);
    return valid ? AEAD_OK : AEAD_AUTH_FAILED;
}
