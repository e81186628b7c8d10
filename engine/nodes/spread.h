/* A checkpoint that is spread over the job's disks, and perhaps its mirror: the root that its
 * shares add up to, and where each of its parts is to be had. A part comes with the packs that it
 * names. */
#ifndef ENGINE_NODES_SPREAD_H
#define ENGINE_NODES_SPREAD_H

#include "engine/nodes/nodes.h"
#include "engine/nodes/relay.h"
#include "engine/pipeline/manifest_reader.h"

struct part_place {
    struct uid save;
    uint32_t server; /* a rank whose disk has it, or RELAY_REMOTE for the mirror */
};

/* Zero is closed. */
struct spread {
    struct part_place *places;    /* by part; NULL if no disk has any of the checkpoint */
    struct buffer root;           /* encoded, under the checkpoint's id */
    ckpt_list *own;               /* what this rank's disk has of it */
    struct manifest_reader share; /* of that, or closed if it cannot be used */
    ckpt_list *mirrored;          /* on rank 0: the mirror's whole copy, if that is needed */
};

/* Collective. Gives CKPT_ECORRUPT if some share is nowhere. Without `can_relay`, the mirror is
 * preferred to other nodes' disks. Close it even after a failure. */
int spread_open(struct spread *out, struct nodes *nodes, const char *run, struct uid id,
                bool can_relay);
void spread_close(struct spread *spread);

#endif
