/* Joining the parts of a save into its root, and checking that they make one whole checkpoint. If
 * the description is a share's, they need only be that node's. */
#ifndef ENGINE_MANIFEST_ASSEMBLE_H
#define ENGINE_MANIFEST_ASSEMBLE_H

#include "base/map.h"
#include "engine/manifest/manifest.h"

/* Takes the parts one at a time, in any order, and keeps no chunk rows. Zero is empty. */
struct assembly {
    struct root root;
    struct pack_list packs; /* that the checkpoint uses */
    struct checksum digest; /* of its parts */
    VEC(struct joined_entry *) entries;
    struct map by_name, replicas;
    uint64_t balance;
    const uint32_t *writers; /* each part's rank, if some ranks write none; else NULL */
};

static inline uint32_t assembly_writer(const struct assembly *assembly, size_t number)
{
    return assembly->writers ? assembly->writers[number] : (uint32_t)number;
}

/* `description` must outlive the assembly. */
int assembly_begin(struct assembly *assembly, struct uid save,
                   const struct description *description, size_t part_count);

/* `object` is the part as stored. A note of failure gives the failure. */
int assembly_add(struct assembly *assembly, uint32_t rank, const struct buffer *object);

/* In place of parts: a region that a rank is going to write, and the tiles of a share's root. */
int assembly_add_region(struct assembly *assembly, uint32_t rank, const ckpt_entry *entry,
                        const struct region *region);
int assembly_add_share(struct assembly *assembly, const struct root *share);

/* Fails if another rank has given other contents for the same piece. */
int assembly_add_replica(struct assembly *assembly, uint32_t rank, const struct replica *replica);

/* Checks the tilings, completes the root with its byte counts, and sorts the packs. */
int assembly_finish(struct assembly *assembly);
void assembly_free(struct assembly *assembly);

#endif
