#include "server/commands/store/archive.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <tar.h>
#include <time.h>
#include <unistd.h>

#include "common/bytes.h"

enum { BLOCK_BYTES = 512, CHUNK_BYTES = 128 * BLOCK_BYTES, BASE_256_MARKER = 0x80 };

static const char format_name[] = "FORMAT", format_text[] = "throng backup 1\n", checksums_name[] = "SHA256SUMS";

struct ustar_header {
    char name[ARCHIVE_NAME_BYTES], mode[8], uid[8], gid[8], size[12], mtime[12], checksum[8], type;
    char link_name[100], magic[TMAGLEN], version[TVERSLEN], unused[247];
};
static_assert(sizeof(struct ustar_header) == BLOCK_BYTES);

bool archive_is_valid_name(const char *name) {
    size_t length = strnlen(name, ARCHIVE_NAME_BYTES);
    return length > 0 && length < ARCHIVE_NAME_BYTES && name[0] != '.' && strpbrk(name, "/\\\n") == nullptr;
}

static size_t round_up_to_block(size_t length) {
    return (length + BLOCK_BYTES - 1) / BLOCK_BYTES * BLOCK_BYTES;
}

static void set_header_checksum(struct ustar_header *header) {
    unsigned sum = 0;
    memset(header->checksum, ' ', sizeof header->checksum);
    for (size_t i = 0; i < sizeof *header; i++)
        sum += ((const uint8_t *)header)[i];
    snprintf(header->checksum, sizeof header->checksum - 1, "%06o", sum & 0777777);
}

static bool add_checksum(struct archive *archive, const char *name, crypto_hash_sha256_state *hash,
                         struct error *error) {
    uint8_t digest[crypto_hash_sha256_BYTES];
    char hex[2 * sizeof digest + 1];
    if (archive->member_count++ == ARCHIVE_MAX_MEMBERS)
        return error_set(error, "%s has more than %d members", archive->path, ARCHIVE_MAX_MEMBERS);
    crypto_hash_sha256_final(hash, digest);
    archive->checksums_length += (size_t)snprintf(archive->checksums + archive->checksums_length,
                                                  sizeof archive->checksums - archive->checksums_length, "%s  %s\n",
                                                  sodium_bin2hex(hex, sizeof hex, digest, sizeof digest), name);
    return true;
}

static bool write_bytes(int fd, const char *path, const void *bytes, size_t length, struct error *error) {
    for (size_t offset = 0; offset < length;) {
        ssize_t count = TEMP_FAILURE_RETRY(write(fd, (const char *)bytes + offset, length - offset));
        if (count < 0)
            return error_set(error, "cannot write %s: %s", path, strerror(errno));
        offset += (size_t)count;
    }
    return true;
}

/* ---- Writing ---- */

static bool write_padded(struct archive *archive, const void *bytes, size_t length, struct error *error) {
    static const uint8_t zeros[BLOCK_BYTES];
    return write_bytes(archive->fd, archive->path, bytes, length, error) &&
           write_bytes(archive->fd, archive->path, zeros, round_up_to_block(length) - length, error);
}

/* A `size` of 8 GiB or more does not fit in octal, so it is written in base 256, as GNU tar and bsdtar do. */
static bool write_header(struct archive *archive, const char *name, uint64_t size, struct error *error) {
    struct ustar_header header = {.mode = "0000600", .uid = "0000000", .gid = "0000000", .type = REGTYPE};
    constexpr uint64_t max_octal = 077777777777;
    memcpy(header.magic, TMAGIC, TMAGLEN);
    memcpy(header.version, TVERSION, TVERSLEN);
    snprintf(header.name, sizeof header.name, "%s", name);
    snprintf(header.mtime, sizeof header.mtime, "%011" PRIo64, (uint64_t)time(nullptr) & max_octal);
    if (size <= max_octal) {
        snprintf(header.size, sizeof header.size, "%011" PRIo64, size);
    } else {
        header.size[0] = (char)BASE_256_MARKER;
        store_be64((uint8_t *)header.size + 4, size);
    }
    set_header_checksum(&header);
    return write_padded(archive, &header, sizeof header, error);
}

bool archive_write_start(struct archive *archive, struct error *error) {
    crypto_hash_sha256_state hash;
    crypto_hash_sha256_init(&hash);
    crypto_hash_sha256_update(&hash, (const uint8_t *)format_text, strlen(format_text));
    return write_header(archive, format_name, strlen(format_text), error) &&
           write_padded(archive, format_text, strlen(format_text), error) &&
           add_checksum(archive, format_name, &hash, error);
}

bool archive_write_member(struct archive *archive, const char *name, int source_fd, struct error *error) {
    struct stat status;
    if (fstat(source_fd, &status) != 0 || !S_ISREG(status.st_mode))
        return error_set(error, "cannot back up %s: it is not a regular file", name);
    crypto_hash_sha256_state hash;
    crypto_hash_sha256_init(&hash);
    uint8_t chunk[CHUNK_BYTES];
    bool is_ok = write_header(archive, name, (uint64_t)status.st_size, error);
    for (off_t offset = 0; is_ok && offset < status.st_size; offset += CHUNK_BYTES) {
        size_t length = (size_t)MIN(status.st_size - offset, (off_t)CHUNK_BYTES);
        ssize_t count = TEMP_FAILURE_RETRY(pread(source_fd, chunk, length, offset));
        is_ok = count == (ssize_t)length
                    ? write_padded(archive, chunk, length, error)
                    : error_set(error, "cannot read %s: %s", name,
                                count < 0 ? strerror(errno) : "it was truncated during the backup");
        if (is_ok)
            crypto_hash_sha256_update(&hash, chunk, length);
    }
    sodium_memzero(chunk, sizeof chunk);
    return is_ok && add_checksum(archive, name, &hash, error);
}

bool archive_write_end(struct archive *archive, struct error *error) {
    return write_header(archive, checksums_name, archive->checksums_length, error) &&
           write_padded(archive, archive->checksums, archive->checksums_length, error) &&
           write_padded(archive, (uint8_t[2 * BLOCK_BYTES]){}, 2 * (size_t)BLOCK_BYTES, error);
}

/* ---- Reading ---- */

static bool report_corruption(const struct archive *archive, const char *reason, struct error *error) {
    return error_set(error, "%s is corrupt: %s; use another backup", archive->path, reason);
}

/* Reads `length` bytes and their padding. `bytes` has capacity for both. */
static bool read_padded(struct archive *archive, void *bytes, size_t length, struct error *error) {
    size_t padded_length = round_up_to_block(length);
    for (size_t offset = 0; offset < padded_length;) {
        ssize_t count = TEMP_FAILURE_RETRY(read(archive->fd, (char *)bytes + offset, padded_length - offset));
        if (count <= 0)
            return count == 0 ? error_set(error, "%s is truncated; use another backup", archive->path)
                              : error_set(error, "cannot read %s: %s", archive->path, strerror(errno));
        offset += (size_t)count;
    }
    return sodium_is_zero((uint8_t *)bytes + length, padded_length - length) ||
           report_corruption(archive, "a member's padding is not zero", error);
}

static bool read_header(struct archive *archive, struct ustar_header *header, uint64_t *size, struct error *error) {
    if (!read_padded(archive, header, sizeof *header, error))
        return false;
    if (archive->member_count == 0 && strncmp(header->name, format_name, sizeof header->name) != 0)
        return error_set(error,
                         "%s was not written by throngd backup --all; to restore a backup of the store alone, copy it "
                         "to store.mdb",
                         archive->path);
    struct ustar_header expected = *header;
    set_header_checksum(&expected);
    if (memcmp(header, &expected, sizeof expected) != 0 || header->type != REGTYPE ||
        !archive_is_valid_name(header->name))
        return report_corruption(archive, "a member's header is invalid", error);
    char octal[sizeof header->size + 1] = {};
    memcpy(octal, header->size, sizeof header->size);
    *size = (uint8_t)octal[0] == BASE_256_MARKER ? load_be64((uint8_t *)octal + 4) : strtoull(octal, nullptr, 8);
    return true;
}

static bool extract_member(struct archive *archive, int directory_fd, const char *name, uint64_t size,
                           struct error *error) {
    int fd = openat(directory_fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return error_set(error, "cannot write %s: %s", name, strerror(errno));
    crypto_hash_sha256_state hash;
    crypto_hash_sha256_init(&hash);
    uint8_t chunk[CHUNK_BYTES];
    bool is_ok = true;
    for (uint64_t offset = 0; is_ok && offset < size; offset += CHUNK_BYTES) {
        size_t length = (size_t)MIN(size - offset, (uint64_t)CHUNK_BYTES);
        is_ok = read_padded(archive, chunk, length, error) && write_bytes(fd, name, chunk, length, error);
        if (is_ok)
            crypto_hash_sha256_update(&hash, chunk, length);
    }
    if (is_ok && archive->member_count == 0 && (size != strlen(format_text) || memcmp(chunk, format_text, size) != 0))
        is_ok = error_set(error, "%s is corrupt, or has a newer format; upgrade throngd", archive->path);
    sodium_memzero(chunk, sizeof chunk);
    is_ok = is_ok && (fsync(fd) == 0 || error_set(error, "cannot write %s: %s", name, strerror(errno)));
    close(fd);
    return is_ok && add_checksum(archive, name, &hash, error);
}

static bool verify_end(struct archive *archive, uint64_t checksums_size, struct error *error) {
    uint8_t bytes[sizeof archive->checksums + BLOCK_BYTES];
    bool has_same_size = checksums_size == archive->checksums_length;
    if (has_same_size && !read_padded(archive, bytes, archive->checksums_length, error))
        return false;
    if (!has_same_size || memcmp(bytes, archive->checksums, archive->checksums_length) != 0)
        return report_corruption(archive, "SHA256SUMS does not match the members", error);
    return read_padded(archive, bytes, 2 * (size_t)BLOCK_BYTES, error) &&
           (sodium_is_zero(bytes, 2 * (size_t)BLOCK_BYTES) ||
            report_corruption(archive, "its end marker is not zero", error));
}

bool archive_extract_members(struct archive *archive, int directory_fd, struct error *error) {
    struct ustar_header header;
    uint64_t size;
    while (read_header(archive, &header, &size, error)) {
        if (strcmp(header.name, checksums_name) == 0)
            return verify_end(archive, size, error);
        if (!extract_member(archive, directory_fd, header.name, size, error))
            break;
    }
    return false;
}
