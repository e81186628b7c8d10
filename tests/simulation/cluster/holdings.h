/* What each disk and the mirror hold, as their logs say. Each record is checked as it arrives. */
#ifndef TESTS_SIMULATION_CLUSTER_HOLDINGS_H
#define TESTS_SIMULATION_CLUSTER_HOLDINGS_H

#include "engine/state/record.h"
#include "tests/simulation/cluster/facts.h"

/* A manifest that a site has committed or held. */
struct holding {
    enum site where;
    struct uid save;
    struct summary summary;  /* without its strings and metrics */
    struct version *version; /* NULL for a share that has been delivered to the mirror */
    struct pack_ref *packs;
    size_t pack_count;
    uint64_t record;
    int64_t since, until;
    int64_t harmed_at; /* when it first lacked a pack */
    bool is_held;
};

void holdings_clear(void);
void holdings_wipe(enum site where);

/* The store tells of these as they happen. */
void holdings_see_record(enum site where, const struct record *record,
                         const struct process *sender);
void holdings_see_sync(enum site where, uint64_t number);

/* Deletes a pack of the mirror behind the engine's back. */
void holdings_lose_pack(void);
bool holdings_were_harmed(void);

bool holdings_need(enum site where, const char *key);

/* Those that are there now, in no order; NULL past the last. */
const struct holding *holdings_at(enum site where, size_t index);

/* Its committed manifest, or on a disk also its held share; NULL if there is none now. */
const struct holding *holding_of(enum site where, const struct version *version);

/* Whether the mirror has ever committed all of it, in a record that is durable. */
bool holdings_have_mirrored(const struct version *version);

/* The last in the mirror's order, or NULL. */
const struct holding *holdings_mirror_latest(void);

/* Whether the mirror's log has, or has had, a checkpoint that this one does not descend from. */
bool holdings_mirror_has_left(const struct version *version);

#endif
