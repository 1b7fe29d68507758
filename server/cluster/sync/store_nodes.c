#include "server/cluster/sync/store_nodes.h"

#include <sodium.h>
#include <sys/stat.h>

#include "common/textfile.h"
#include "server/base/directory.h"

/* Hashes the directory's device and inode with the boot id, so that a copy, on this machine or another, is a different
 * store. */
uint64_t store_nodes_get_file_id(const char *directory) {
    struct stat directory_stat;
    struct textfile boot_id;
    if (stat(directory_get_state_directory(directory), &directory_stat) != 0 ||
        !textfile_read("/proc/sys/kernel/random/boot_id", crypto_generichash_KEYBYTES_MAX, &boot_id,
                       &(struct error){0}))
        return 0;
    uint8_t hash[crypto_generichash_BYTES_MIN];
    const uint64_t inode_id[] = {directory_stat.st_dev, directory_stat.st_ino};
    crypto_generichash(hash, sizeof hash, (const uint8_t *)inode_id, sizeof inode_id, (const uint8_t *)boot_id.text,
                       boot_id.length);
    textfile_free(&boot_id);
    return load_be64(hash);
}

bool store_nodes_has_moved(struct peers *peers, const struct peer *peer) {
    if (!peer->has_store || peer->store_id == 0)
        return false;
    PEERS_FOR_EACH (other, peers)
        if (other->has_store && other->store_id == peer->store_id && other->store_generation > peer->store_generation)
            return true;
    return peers->status.has_store && peers->status.store_id == peer->store_id;
}

unsigned store_nodes_count_remote(struct peers *peers, struct peer **store_node) {
    unsigned count = 0;
    PEERS_FOR_EACH (peer, peers)
        if (peer->has_store && !store_nodes_has_moved(peers, peer)) {
            *store_node = peer;
            count++;
        }
    return count;
}
