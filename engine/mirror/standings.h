/* Where a disk's checkpoints stand in the history that the run's mirror has. The mirror's log
 * decides, by the claims that it has granted and by descent, and never by a time.
 *
 * A checkpoint is set aside if its job claimed nothing there, and the mirror has gone on from
 * another; or if a person has removed it there. It is then kept, but neither resumed from nor
 * copied. */
#ifndef ENGINE_MIRROR_STANDINGS_H
#define ENGINE_MIRROR_STANDINGS_H

#include "base/map.h"
#include "engine/store/store.h"

struct standing {
    struct summary summary; /* without its strings and metrics */
    struct standing *parent;
    uint64_t since, until;  /* the local records that added it, and removed it or 0 */
    bool exists, is_marked; /* as diverged, in the local log */
    bool is_accepted;       /* it, or a descendant, is in the mirror or has a claim there */
    bool is_set_aside;
    bool is_untraced;  /* a share, set aside only because this disk never had its ancestors */
    bool is_discarded; /* it was removed everywhere */
};

/* Zero is empty. */
struct standings {
    VEC(struct standing) all; /* in the local order, with held shares and removed checkpoints */
    struct map by_id;
    bool is_current; /* the mirror has no later generation than this disk knows of */
};

/* In two steps, so that nobody holds the locks of both logs. `own_claim` counts as granted. */
int standings_read_local(struct standings *out, ckpt_store *local, const char *run);
void standings_judge(struct standings *standings, const struct run_state *mirrored,
                     struct uid own_claim);

/* Both, from the logs as they were last read. Free the result even after a failure. */
int standings_read(struct standings *out, ckpt_store *local, ckpt_store *remote, const char *run,
                   struct uid own_claim);
void standings_free(struct standings *standings);

/* Warns of the last checkpoint that is set aside, unless it has been
 * marked already. */
int standings_warn(ckpt_store *local, ckpt_store *remote, const char *run);

/* The same, for standings that have been read. `last` may be NULL. */
void standings_warn_of(const struct standing *last, ckpt_store *local, const char *run);

/* NULL if the disk has never had it. */
struct standing *standings_find(const struct standings *standings, struct uid id);

bool standings_set_aside(const struct standings *standings, struct uid id);

/* Of those that were not removed everywhere; or NULL. */
const struct standing *standings_last_set_aside(const struct standings *standings);

/* Gives a local checkpoint the generation that it has, or would get, in the mirror. */
void standings_place(struct summary *summary, const struct standings *standings,
                     const struct run_state *mirrored);

#endif
