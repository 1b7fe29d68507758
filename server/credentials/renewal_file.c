#include "server/credentials/renewal_file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "common/bytes.h"
#include "server/base/manifest.h"

#define MAGIC_PREFIX "throng renewals "
#define FIRST_LINE MAGIC_PREFIX "1\n"
#define TEMPORARY_FILE_NAME DIRECTORY_RENEWALS ".new"
#define LOCK_FILE_NAME DIRECTORY_RENEWALS ".lock"

enum { NAME_OFFSET = 0, RENEWED_OFFSET = 8, SINCE_OFFSET = 16, LENGTH_OFFSET = 24, DIGEST_BYTES = 32 };

bool renewal_decode(const uint8_t *bytes, size_t length, struct renewal *renewal) {
    if (length < RENEWAL_HEADER_BYTES)
        return false;
    renewal->name = load_be64(bytes + NAME_OFFSET);
    renewal->renewed_us = load_be64(bytes + RENEWED_OFFSET);
    renewal->since_us = load_be64(bytes + SINCE_OFFSET);
    renewal->packed.length = load_be16(bytes + LENGTH_OFFSET);
    if (renewal->packed.length > MIN(length - RENEWAL_HEADER_BYTES, (size_t)CREDENTIAL_MAX_BYTES))
        return false;
    memcpy(renewal->packed.bytes, bytes + RENEWAL_HEADER_BYTES, renewal->packed.length);
    return true;
}

/* ---- Reading ---- */

static bool set_read_error(const struct renewal_reader *reader, struct error *error) {
    if (ferror(reader->file))
        return error_set(error, "cannot read %s: %s", reader->path.text, strerror(errno));
    return error_set(error,
                     "%s is corrupt or truncated; restore it, or remove it and run throngd accept-loss renewals and "
                     "throngd renew --all",
                     reader->path.text);
}

static bool read_and_hash(struct renewal_reader *reader, void *bytes, size_t length) {
    reader->offset += length;
    return fread(bytes, 1, length, reader->file) == length &&
           crypto_generichash_update(&reader->hash, bytes, length) == 0;
}

bool renewal_reader_open(struct renewal_reader *reader, const char *path, struct error *error) {
    *reader = (struct renewal_reader){.file = fopen(path, "re")};
    if (reader->file == NULL)
        return error_set(error, "cannot read %s: %s", path, strerror(errno));
    snprintf(reader->path.text, sizeof reader->path.text, "%s", path);
    crypto_generichash_init(&reader->hash, NULL, 0, DIGEST_BYTES);
    uint8_t line[sizeof FIRST_LINE - 1], length[2];
    if (!read_and_hash(reader, line, sizeof line))
        return set_read_error(reader, error);
    if (memcmp(line, MAGIC_PREFIX, strlen(MAGIC_PREFIX)) != 0)
        return error_set(error, "%s is not a file of renewals, as throngd renew writes it", path);
    if (memcmp(line, FIRST_LINE, sizeof line) != 0)
        return error_set(error, "%s has a format that this version cannot read; upgrade throngd", path);
    if (!read_and_hash(reader, length, sizeof length))
        return set_read_error(reader, error);
    struct signed_authorities *authorities = &reader->authorities;
    authorities->length = load_be16(length);
    return (authorities->length <= sizeof authorities->bytes &&
            read_and_hash(reader, authorities->bytes, authorities->length)) ||
           set_read_error(reader, error);
}

void renewal_reader_close(struct renewal_reader *reader) {
    if (reader->file != NULL)
        fclose(reader->file);
    reader->file = NULL;
}

bool renewal_reader_next(struct renewal_reader *reader, struct renewal *renewal, bool *has_renewal,
                         struct error *error) {
    uint8_t bytes[RENEWAL_MAX_BYTES], digest[DIGEST_BYTES];
    if (!read_and_hash(reader, bytes, RENEWAL_HEADER_BYTES))
        return set_read_error(reader, error);
    size_t length = load_be16(bytes + LENGTH_OFFSET);
    *has_renewal = length > 0;
    if (*has_renewal)
        return (length <= CREDENTIAL_MAX_BYTES && read_and_hash(reader, bytes + RENEWAL_HEADER_BYTES, length) &&
                renewal_decode(bytes, RENEWAL_HEADER_BYTES + length, renewal)) ||
               set_read_error(reader, error);
    crypto_generichash_final(&reader->hash, digest, sizeof digest);
    return (fread(bytes, 1, DIGEST_BYTES + 1, reader->file) == DIGEST_BYTES &&
            memcmp(bytes, digest, DIGEST_BYTES) == 0) ||
           set_read_error(reader, error);
}

/* ---- Writing ---- */

static bool set_write_error(const struct renewal_writer *writer, struct error *error) {
    return error_set(error, "cannot write %s/" DIRECTORY_RENEWALS ": %s", writer->state_directory, strerror(errno));
}

static bool write_and_hash(struct renewal_writer *writer, const void *bytes, size_t length, struct error *error) {
    crypto_generichash_update(&writer->hash, bytes, length);
    return fwrite(bytes, 1, length, writer->temporary_file) == length || set_write_error(writer, error);
}

static bool write_renewal(struct renewal_writer *writer, const struct renewal *renewal, struct error *error) {
    uint8_t header[RENEWAL_HEADER_BYTES];
    writer->new_version = MAX(writer->new_version, 1 + renewal->renewed_us);
    store_be64(header + NAME_OFFSET, renewal->name);
    store_be64(header + RENEWED_OFFSET, renewal->renewed_us);
    store_be64(header + SINCE_OFFSET, renewal->since_us);
    store_be16(header + LENGTH_OFFSET, (uint16_t)renewal->packed.length);
    return write_and_hash(writer, header, sizeof header, error) &&
           write_and_hash(writer, renewal->packed.bytes, renewal->packed.length, error);
}

static bool read_next_old_renewal(struct renewal_writer *writer, struct error *error) {
    writer->old_version = MAX(writer->old_version, 1 + writer->next.renewed_us);
    return renewal_reader_next(&writer->old_reader, &writer->next, &writer->has_next, error) &&
           (!writer->has_next || credential_decode_unverified(&writer->next.packed, &writer->next_credential) ||
            set_read_error(&writer->old_reader, error));
}

bool renewal_writer_open(struct renewal_writer *writer, const char *directory,
                         const struct signed_authorities *authorities, struct error *error) {
    *writer = (struct renewal_writer){
        .state_directory = directory_get_state_directory(directory), .directory = directory, .new_version = 1};
    writer->lock_fd = open(directory_join_path(writer->state_directory, LOCK_FILE_NAME).text,
                           O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (writer->lock_fd < 0 || TEMP_FAILURE_RETRY(flock(writer->lock_fd, LOCK_EX)) != 0)
        return set_write_error(writer, error);
    struct path path = directory_join_path(writer->state_directory, DIRECTORY_RENEWALS);
    if (path_exists(path.text) &&
        !(renewal_reader_open(&writer->old_reader, path.text, error) && read_next_old_renewal(writer, error)))
        return false;
    if (signed_authorities_get_time_us(&writer->old_reader.authorities) > signed_authorities_get_time_us(authorities))
        authorities = &writer->old_reader.authorities;

    /* The temporary file has a fixed name, so the next command replaces whatever a killed one left. */
    path = directory_join_path(writer->state_directory, TEMPORARY_FILE_NAME);
    unlink(path.text);
    writer->temporary_file = fopen(path.text, "wxe");
    if (writer->temporary_file == NULL)
        return set_write_error(writer, error);
    uint8_t length[2];
    store_be16(length, (uint16_t)authorities->length);
    crypto_generichash_init(&writer->hash, NULL, 0, DIGEST_BYTES);
    return write_and_hash(writer, FIRST_LINE, strlen(FIRST_LINE), error) &&
           write_and_hash(writer, length, sizeof length, error) &&
           write_and_hash(writer, authorities->bytes, authorities->length, error);
}

void renewal_writer_close(struct renewal_writer *writer) {
    renewal_reader_close(&writer->old_reader);
    if (writer->temporary_file != NULL) {
        fclose(writer->temporary_file);
        unlink(directory_join_path(writer->state_directory, TEMPORARY_FILE_NAME).text);
    }
    if (writer->lock_fd >= 0)
        close(writer->lock_fd);
}

static int compare_next(const struct renewal_writer *writer, uint64_t name, const uint8_t public_key[KEY_BYTES]) {
    if (!writer->has_next || writer->next.name != name)
        return writer->has_next && writer->next.name < name ? -1 : 1;
    return memcmp(writer->next_credential.public_key, public_key, KEY_BYTES);
}

bool renewal_writer_seek(struct renewal_writer *writer, uint64_t name, const uint8_t public_key[KEY_BYTES],
                         const struct renewal **existing, struct error *error) {
    int order;
    while ((order = compare_next(writer, name, public_key)) < 0)
        if (!write_renewal(writer, &writer->next, error) || !read_next_old_renewal(writer, error))
            return false;
    *existing = order == 0 ? &writer->next : NULL;
    return true;
}

bool renewal_writer_add(struct renewal_writer *writer, const struct renewal *renewal,
                        const struct credential *credential, struct error *error) {
    const struct renewal *existing;
    if (!renewal_writer_seek(writer, renewal->name, credential->public_key, &existing, error))
        return false;
    if (existing != NULL && !credential_is_newer(credential, &writer->next_credential))
        return true;
    return write_renewal(writer, renewal, error) && (existing == NULL || read_next_old_renewal(writer, error));
}

bool renewal_writer_commit(struct renewal_writer *writer, struct error *error) {
    while (writer->has_next)
        if (!write_renewal(writer, &writer->next, error) || !read_next_old_renewal(writer, error))
            return false;
    struct manifest manifest;
    manifest_read(writer->directory, &manifest, error);
    if (!manifest_check_version(writer->directory, &manifest, MANIFEST_RENEWALS, writer->old_version, error))
        return false;
    uint8_t digest[DIGEST_BYTES];
    if (!write_and_hash(writer, (uint8_t[RENEWAL_HEADER_BYTES]){0}, RENEWAL_HEADER_BYTES, error))
        return false;
    crypto_generichash_final(&writer->hash, digest, sizeof digest);
    int directory_fd = open(writer->state_directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool saved = (directory_fd >= 0 && fwrite(digest, sizeof digest, 1, writer->temporary_file) == 1 &&
                  fflush(writer->temporary_file) == 0 && fsync(fileno(writer->temporary_file)) == 0 &&
                  renameat(directory_fd, TEMPORARY_FILE_NAME, directory_fd, DIRECTORY_RENEWALS) == 0 &&
                  fsync(directory_fd) == 0) ||
                 set_write_error(writer, error);
    if (directory_fd >= 0)
        close(directory_fd);
    if (saved)
        manifest_set_version(writer->directory, MANIFEST_RENEWALS, writer->new_version);
    return saved;
}
