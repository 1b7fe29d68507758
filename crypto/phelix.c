#include "crypto/phelix.h"

#include "crypto/tag_check.h"

typedef uint32_t phelix_word;
#include "crypto/phelix_core.h"

enum { WORD_BYTES = 4, KEY_MIXING_ROUNDS = 8 };

struct phelix_stream {
    struct phelix_state state;
    struct phelix_schedule schedule;
    uint64_t block;
};

/* Loads a little-endian word from the first `bytes` bytes at `source`, zero-extended. */
PHELIX_INLINE uint32_t load_word(const uint8_t *source, size_t bytes) {
    uint32_t word = 0;
    memcpy(&word, source, bytes);
    return le32toh(word);
}

PHELIX_INLINE void store_word(uint8_t *destination, uint32_t word, size_t bytes) {
    word = htole32(word);
    memcpy(destination, &word, bytes);
}

static void load_words(const uint8_t *source, uint32_t *words, size_t count) {
    for (size_t i = 0; i < count; i++)
        words[i] = load_word(source + i * WORD_BYTES, WORD_BYTES);
}

bool phelix_init(struct phelix_key *phelix, const uint8_t *key, size_t key_bytes) {
    if (key_bytes > PHELIX_MAX_KEY_BYTES)
        return false;
    *phelix = (struct phelix_key){.key_bytes = (uint32_t)key_bytes};
    if (key_bytes > 0)
        memcpy(phelix->working_key, key, key_bytes);

    /* A Feistel network: each round mixes one half of the key into the other. */
    uint32_t words[PHELIX_KEY_WORDS];
    load_words(phelix->working_key, words, PHELIX_KEY_WORDS);
    for (size_t round = 0; round < KEY_MIXING_ROUNDS; round++) {
        const uint32_t *from = words + 4 * (round % 2);
        uint32_t z[5] = {from[0], from[1], from[2], from[3], phelix->key_bytes + 64};
        phelix_run_half_block(z, 0, 0);
        phelix_run_half_block(z, 0, 0);
        for (size_t i = 0; i < 4; i++)
            words[4 * (1 - round % 2) + i] ^= z[i];
    }
    for (size_t i = 0; i < PHELIX_KEY_WORDS; i++)
        store_word(phelix->working_key + i * WORD_BYTES, words[i], WORD_BYTES);
    return true;
}

/* Runs one Phelix block on the word `in` and returns the output word. When `opening`, only the bits in `valid_mask` are
 * absorbed as plaintext. */
PHELIX_INLINE uint32_t crypt_word(struct phelix_stream *stream, uint32_t in, bool opening, uint32_t valid_mask) {
    uint64_t block = stream->block++;
    uint32_t out = in ^ phelix_generate_keystream(&stream->state, &stream->schedule, block, block % 4);
    phelix_absorb(&stream->state, &stream->schedule, block, block % 4, opening ? out & valid_mask : in);
    return out;
}

PHELIX_INLINE uint32_t encrypt_word(struct phelix_stream *stream, uint32_t plaintext) {
    return crypt_word(stream, plaintext, false, UINT32_MAX);
}

/* Encrypts or decrypts `bytes` bytes from `in` to `out`. If `out` is NULL, only absorbs them. */
PHELIX_INLINE void crypt_bytes(struct phelix_stream *stream, const uint8_t *in, uint8_t *out, size_t bytes,
                               bool opening) {
    size_t tail_bytes = bytes % WORD_BYTES;
    size_t full_word_bytes = bytes - tail_bytes;
    for (size_t offset = 0; offset < full_word_bytes; offset += WORD_BYTES) {
        uint32_t word = crypt_word(stream, load_word(in + offset, WORD_BYTES), opening, UINT32_MAX);
        if (out != NULL)
            store_word(out + offset, word, WORD_BYTES);
    }
    if (tail_bytes > 0) {
        uint32_t word =
            crypt_word(stream, load_word(in + full_word_bytes, tail_bytes), opening, (1U << (8 * tail_bytes)) - 1);
        if (out != NULL)
            store_word(out + full_word_bytes, word, tail_bytes);
    }
}

/* Encrypts `message`, or decrypts it if `opening`, and writes the computed tag to `tag`. */
static void crypt_message(const struct phelix_key *phelix, const struct aead_message *message, bool opening,
                          uint8_t tag[AEAD_MAX_TAG_BYTES]) {
    struct phelix_stream stream = {.block = 0};
    uint32_t nonce[PHELIX_NONCE_WORDS];
    load_words(phelix->working_key, stream.schedule.first, PHELIX_KEY_WORDS);
    load_words(message->nonce, nonce, PHELIX_NONCE_WORDS);
    uint32_t tag_bits = 8 * (uint32_t)message->tag_bytes;
    phelix_init_state(&stream.state, &stream.schedule, nonce, 4 * phelix->key_bytes + 256 * (tag_bits % 128));
    for (size_t i = 0; i < PHELIX_INIT_BLOCKS; i++)
        encrypt_word(&stream, 0);

    stream.state.z[1] ^= PHELIX_ASSOCIATED_MARK;
    crypt_bytes(&stream, message->associated_data, NULL, message->associated_data_bytes, false);
    stream.state.z[1] ^= PHELIX_ASSOCIATED_MARK;
    crypt_bytes(&stream, message->in, message->out, message->bytes, opening);

    stream.state.z[0] ^= PHELIX_TAG_MARK;
    stream.state.z[2] ^= (uint32_t)((uint64_t)message->associated_data_bytes >> 32);
    stream.state.z[4] ^= (uint32_t)message->associated_data_bytes;
    /* The tag is the ciphertext of the last four blocks, not their keystream. */
    for (size_t i = 0; i < PHELIX_MIXING_BLOCKS + PHELIX_TAG_WORDS; i++)
        store_word(tag + i % PHELIX_TAG_WORDS * WORD_BYTES, encrypt_word(&stream, message->bytes % WORD_BYTES),
                   WORD_BYTES);
}

static bool has_valid_lengths(const struct aead_message *message) {
    return message->nonce_bytes == PHELIX_NONCE_BYTES && aead_is_tag_length_valid(message);
}

enum aead_result phelix_seal(const struct phelix_key *phelix, const struct aead_message *message) {
    if (!has_valid_lengths(message))
        return AEAD_BAD_LENGTH;
    uint8_t tag[AEAD_MAX_TAG_BYTES];
    crypt_message(phelix, message, false, tag);
    memcpy(message->tag, tag, message->tag_bytes);
    return AEAD_OK;
}

enum aead_result phelix_open(const struct phelix_key *phelix, const struct aead_message *message) {
    if (!has_valid_lengths(message))
        return AEAD_BAD_LENGTH;
    uint8_t tag[AEAD_MAX_TAG_BYTES];
    crypt_message(phelix, message, true, tag);
    return tag_verify(tag, message->tag, message->tag_bytes, message->out, message->bytes) ? AEAD_OK : AEAD_AUTH_FAILED;
}
