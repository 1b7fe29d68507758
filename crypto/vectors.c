#include "crypto/vectors.h"

#include <sodium.h>
#include <stdlib.h>

#include "common/textfile.h"
#include "common/utf8.h"
#include "crypto/cloc.h"
#include "crypto/job.h"
#include "crypto/kernel.h"
#include "crypto/phelix.h"

enum { MAX_FILE_BYTES = 256 << 20 };

static const char record_prefix[] = "record-";

/* One field of a vector, in a heap allocation of its exact size, so that a sanitizer detects overreads. */
struct byte_buffer {
    uint8_t *data;
    size_t length;
};

struct test_vector {
    const struct kernel *kernel;
    const char *algorithm;
    struct byte_buffer key, nonce, aad, plaintext, ciphertext, tag;
    bool valid;
    uint8_t *out; /* output buffer, of the ciphertext's length */
};

static bool check_equal(const uint8_t *actual, struct byte_buffer expected, const char *field_name,
                        struct error *error) {
    return memcmp(actual, expected.data, expected.length) == 0 || error_set(error, "wrong %s", field_name);
}

static bool report_invalid_lengths(const struct test_vector *v, struct error *error) {
    return error_set(
        error, "%s does not support these lengths: key %zu, nonce %zu, aad %zu, plaintext %zu, ciphertext %zu, tag %zu",
        v->algorithm, v->key.length, v->nonce.length, v->aad.length, v->plaintext.length, v->ciphertext.length,
        v->tag.length);
}

/* Checks the result of opening into `out`: `accepted` must equal v->valid, and `out` must hold the plaintext if
 * accepted and zeros if not. */
static bool check_open_result(const struct test_vector *v, bool accepted, const uint8_t *out, struct error *error) {
    if (accepted != v->valid)
        return error_set(error, accepted ? "accepted, but the vector is marked invalid"
                                         : "rejected, but the vector is marked valid");
    if (accepted)
        return check_equal(out, v->plaintext, "plaintext", error);
    return sodium_is_zero(out, v->ciphertext.length) || error_set(error, "rejected, but the output was not wiped");
}

/* Initializes `aes` from the key of `v`. An AESS key is the key group's key, then K1 and K2. Returns false if the key
 * length is invalid. */
static bool init_block_cipher(const struct test_vector *v, struct aes_key *aes) {
    if (strncmp(v->algorithm, "aess", strlen("aess")) != 0)
        return aes_init(aes, v->kernel, v->key.data, v->key.length);
    if (v->key.length != SUITE_SHARED_KEY_BYTES + AESS_CLIENT_KEY_BYTES ||
        !aes_init(aes, v->kernel, v->key.data, SUITE_SHARED_KEY_BYTES))
        return false;
    struct aes_key shared_key = *aes;
    aess_init(aes, v->kernel, shared_key.schedule, v->key.data + SUITE_SHARED_KEY_BYTES);
    return true;
}

static bool check_block(const struct test_vector *v, struct error *error) {
    struct aes_key aes;
    if (!init_block_cipher(v, &aes) || v->plaintext.length != AES_BLOCK_BYTES ||
        v->ciphertext.length != AES_BLOCK_BYTES)
        return report_invalid_lengths(v, error);
    aes_encrypt_block(&aes, v->plaintext.data, v->out);
    if (!check_equal(v->out, v->ciphertext, "ciphertext", error))
        return false;
    aes_decrypt_block(&aes, v->out, v->out);
    return check_open_result(v, true, v->out, error);
}

static bool check_cbc(const struct test_vector *v, struct error *error) {
    struct aes_key aes;
    size_t blocks = v->plaintext.length / AES_BLOCK_BYTES;
    if (!init_block_cipher(v, &aes) || v->nonce.length != AES_BLOCK_BYTES ||
        v->plaintext.length % AES_BLOCK_BYTES != 0 || v->ciphertext.length != v->plaintext.length)
        return report_invalid_lengths(v, error);
    aes_cbc_encrypt(&aes, v->nonce.data, v->plaintext.data, v->out, blocks);
    if (!check_equal(v->out, v->ciphertext, "ciphertext", error))
        return false;
    aes_cbc_decrypt(&aes, v->nonce.data, v->out, v->out, blocks);
    return check_open_result(v, true, v->out, error);
}

static bool check_gmac(const struct test_vector *v, struct error *error) {
    struct aes_key aes;
    uint8_t tag[AES_BLOCK_BYTES];
    if (!init_block_cipher(v, &aes) || v->nonce.length != GMAC_NONCE_BYTES || v->tag.length != sizeof tag ||
        v->plaintext.length > 0 || v->ciphertext.length > 0)
        return report_invalid_lengths(v, error);
    aes_compute_gmac(&aes, v->nonce.data, v->aad.data, v->aad.length, tag);
    return check_open_result(v, memcmp(tag, v->tag.data, sizeof tag) == 0, v->out, error);
}

static enum aead_result run_aead(const struct test_vector *v, const struct aead_message *message, bool opening) {
    if (strcmp(v->algorithm, "cloc") == 0) {
        struct aes_key aes;
        if (!init_block_cipher(v, &aes))
            return AEAD_BAD_LENGTH;
        return opening ? cloc_open(&aes, message) : cloc_seal(&aes, message);
    }
    struct phelix_key phelix;
    if (!phelix_init(&phelix, v->key.data, v->key.length))
        return AEAD_BAD_LENGTH;
    return opening ? phelix_open(&phelix, message) : phelix_seal(&phelix, message);
}

static bool check_aead(const struct test_vector *v, struct error *error) {
    if (v->valid && v->plaintext.length != v->ciphertext.length)
        return report_invalid_lengths(v, error);
    struct aead_message message = {
        .nonce = v->nonce.data,
        .nonce_bytes = v->nonce.length,
        .associated_data = v->aad.data,
        .associated_data_bytes = v->aad.length,
        .in = v->ciphertext.data,
        .out = v->out,
        .bytes = v->ciphertext.length,
        .tag = v->tag.data,
        .tag_bytes = v->tag.length,
    };
    enum aead_result open_result = run_aead(v, &message, true);
    if (open_result == AEAD_BAD_LENGTH)
        return report_invalid_lengths(v, error);
    if (!check_open_result(v, open_result == AEAD_OK, v->out, error))
        return false;
    if (!v->valid)
        return true;

    uint8_t tag[AEAD_MAX_TAG_BYTES] = {0};
    message.in = v->plaintext.data;
    message.tag = tag;
    run_aead(v, &message, false);
    return check_equal(v->out, v->ciphertext, "ciphertext", error) && check_equal(tag, v->tag, "tag", error);
}

/* Opens `count` copies of the record in `v`. If it is valid, reseals the plaintexts and compares the results with the
 * vector. */
static bool check_record_copies(const struct test_vector *v, const struct suite *suite, struct suite_job *jobs,
                                size_t count, struct error *error) {
    for (size_t i = 0; i < count; i++) {
        memcpy(jobs[i].record, v->aad.data, SUITE_HEADER_BYTES);
        memcpy(job_get_body(&jobs[i]), v->ciphertext.data, v->ciphertext.length);
        memcpy(job_get_body(&jobs[i]) + v->ciphertext.length, v->tag.data, SUITE_TAG_BYTES);
    }
    suite_open(v->kernel, suite, jobs, count);
    for (size_t i = 0; i < count; i++) {
        if (!check_open_result(v, jobs[i].valid, job_get_body(&jobs[i]), error))
            return false;
        size_t after_plaintext = v->ciphertext.length + SUITE_TAG_BYTES - v->plaintext.length;
        memset(job_get_body(&jobs[i]) + v->plaintext.length, 0xa5, v->valid ? after_plaintext : 0);
    }
    if (!v->valid)
        return true;

    suite_seal(v->kernel, suite, jobs, count);
    for (size_t i = 0; i < count; i++)
        if (!check_equal(jobs[i].record, v->aad, "header", error) ||
            !check_equal(job_get_body(&jobs[i]), v->ciphertext, "ciphertext", error) ||
            !check_equal(job_get_body(&jobs[i]) + v->ciphertext.length, v->tag, "tag", error))
            return false;
    return true;
}

static const struct suite *find_record_suite(const char *algorithm) {
    size_t prefix_length = strlen(record_prefix);
    return strncmp(algorithm, record_prefix, prefix_length) == 0 ? suite_find_by_name(algorithm + prefix_length) : NULL;
}

static bool check_record(const struct test_vector *v, struct error *error) {
    const struct suite *suite = find_record_suite(v->algorithm);
    size_t shared_key_bytes = suite->shares_key ? SUITE_SHARED_KEY_BYTES : 0;
    if (v->key.length != shared_key_bytes + suite->key_bytes || v->aad.length != SUITE_HEADER_BYTES ||
        v->tag.length != SUITE_TAG_BYTES)
        return report_invalid_lengths(v, error);
    if (v->valid && (v->nonce.length != JOB_NONCE_BYTES ||
                     memcmp(v->nonce.data, v->aad.data + JOB_NONCE_OFFSET, JOB_NONCE_BYTES) != 0))
        return error_set(error, "the nonce must be bytes 4 to 15 of the header in \"aad\"");
    size_t plaintext_bytes = load_be16(v->aad.data + JOB_LENGTH_OFFSET);
    size_t record_bytes = SUITE_HEADER_BYTES + v->ciphertext.length + SUITE_TAG_BYTES;
    /* TCP framing uses the header's length field, so a record whose size differs from it never reaches a suite. */
    if (suite_get_record_bytes(suite, plaintext_bytes) != record_bytes ||
        (v->valid && v->plaintext.length != plaintext_bytes))
        return !v->valid ||
               error_set(error, "the header's length field, %zu, does not match the plaintext and ciphertext lengths",
                         plaintext_bytes);

    uint8_t shared_key[SUITE_SHARED_STORED_BYTES];
    uint8_t stored[SUITE_MAX_STORED_BYTES];
    if (suite->shares_key)
        suite_store_shared_key(v->key.data, shared_key);
    suite_store_key(suite, v->key.data + shared_key_bytes, stored);

    const struct lane_group_ops *group = v->kernel->groups[suite->id];
    size_t lane_count = group != NULL ? group->lane_count : 1;
    uint8_t *records = malloc(lane_count * record_bytes);
    if (records == NULL)
        return error_set(error, "out of memory");
    struct suite_job jobs[KERNEL_MAX_LANES];
    for (size_t i = 0; i < COUNT_OF(jobs); i++) {
        uint8_t *record = records + (lane_count - 1 - i % lane_count) * record_bytes;
        jobs[i] = (struct suite_job){stored, shared_key, record, record + SUITE_HEADER_BYTES, false};
    }
    bool passed = check_record_copies(v, suite, jobs, 1, error) &&
                  (lane_count == 1 || check_record_copies(v, suite, jobs, lane_count, error));
    free(records);
    return passed;
}

typedef bool check_fn(const struct test_vector *v, struct error *error);

static check_fn *find_checker(const char *algorithm) {
    static const struct {
        const char *algorithm;
        check_fn *check;
    } primitives[] = {
        {"aes", check_block}, {"aess", check_block},  {"aes-cbc", check_cbc}, {"aess-cbc", check_cbc},
        {"gmac", check_gmac}, {"phelix", check_aead}, {"cloc", check_aead},
    };
    for (size_t i = 0; i < COUNT_OF(primitives); i++)
        if (strcmp(algorithm, primitives[i].algorithm) == 0)
            return primitives[i].check;
    return find_record_suite(algorithm) != NULL ? check_record : NULL;
}

static bool read_hex(const json_t *vector, const char *name, struct byte_buffer *bytes, struct error *error) {
    const json_t *field = json_object_get(vector, name);
    size_t digits = json_string_length(field);
    bytes->length = digits / 2;
    bytes->data = malloc(MAX(bytes->length, 1));
    if (bytes->data == NULL)
        return error_set(error, "out of memory");
    if (!json_is_string(field) ||
        sodium_hex2bin(bytes->data, bytes->length, json_string_value(field), digits, NULL, NULL, NULL) != 0)
        return error_set(error, "\"%s\" must be a string of hex digits, two for each byte", name);
    return true;
}

static bool read_vector(const json_t *vector, struct test_vector *v, struct error *error) {
    if (!read_hex(vector, "key", &v->key, error) || !read_hex(vector, "nonce", &v->nonce, error) ||
        !read_hex(vector, "aad", &v->aad, error) || !read_hex(vector, "plaintext", &v->plaintext, error) ||
        !read_hex(vector, "ciphertext", &v->ciphertext, error) || !read_hex(vector, "tag", &v->tag, error))
        return false;
    const json_t *valid = json_object_get(vector, "valid");
    if (!json_is_boolean(valid))
        return error_set(error, "\"valid\" must be true or false");
    v->valid = json_is_true(valid);
    const json_t *tag_bits = json_object_get(vector, "tag_bits");
    if (tag_bits != NULL && json_integer_value(tag_bits) != 8 * (json_int_t)v->tag.length)
        return error_set(error, "\"tag_bits\" must be 8 times the tag's length: only whole bytes are supported");
    v->out = malloc(MAX(v->ciphertext.length, 1));
    return v->out != NULL || error_set(error, "out of memory");
}

enum vectors_result vectors_check(const struct kernel *kernel, const json_t *vector, struct error *error) {
    struct test_vector v = {.kernel = kernel, .algorithm = json_string_value(json_object_get(vector, "algorithm"))};
    check_fn *check = v.algorithm != NULL ? find_checker(v.algorithm) : NULL;
    if (check == NULL) {
        error_format(error, "unknown algorithm \"%s\"", v.algorithm != NULL ? v.algorithm : "");
        return VECTORS_UNKNOWN_ALGORITHM;
    }
    bool passed = read_vector(vector, &v, error) && check(&v, error);
    void *owned[] = {v.key.data, v.nonce.data, v.aad.data, v.plaintext.data, v.ciphertext.data, v.tag.data, v.out};
    for (size_t i = 0; i < COUNT_OF(owned); i++)
        free(owned[i]);
    return passed ? VECTORS_PASSED : VECTORS_FAILED;
}

json_t *vectors_load(const char *path, struct error *error) {
    struct textfile file;
    if (!textfile_read(path, MAX_FILE_BYTES, &file, error))
        return NULL;
    size_t bom_length = utf8_get_bom_length(file.text, file.length);
    json_error_t json_error;
    json_t *root = json_loadb(file.text + bom_length, file.length - bom_length, JSON_REJECT_DUPLICATES, &json_error);
    textfile_free(&file);
    json_t *list = json_object_get(root, "vectors");
    if (root == NULL)
        error_format(error, "%s:%d: not JSON in UTF-8: %s", path, json_error.line, json_error.text);
    else if (json_array_size(list) == 0)
        error_format(error, "%s holds no vectors; it must look like {\"vectors\": [{...}]}", path);
    list = json_array_size(list) > 0 ? json_incref(list) : NULL;
    json_decref(root);
    return list;
}
