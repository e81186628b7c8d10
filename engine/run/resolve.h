/* Choosing the checkpoint that a run loads, from its store and its mirror together.
 *
 * A mirror that cannot be read is an error: it may hold something newer or better. */
#ifndef ENGINE_RUN_RESOLVE_H
#define ENGINE_RUN_RESOLVE_H

#include "engine/run/run.h"
#include "engine/store/list.h"

/* Zero is none. */
struct resolution {
    ckpt_list *list; /* of the one checkpoint */
    bool in_mirror;
    double score; /* for "best" */
};

/* The address for a ref that is given to a run, from mem_alloc. */
char *run_address(const ckpt_run *run, const char *ref);

int resolve_address(struct resolution *out, ckpt_run *run, const char *address);

/* The run's newest checkpoint that is in no worse a state than `worst`, and whose save is not in
 * `passed`, if there is one. */
int resolve_newest(struct resolution *out, ckpt_run *run, ckpt_state worst,
                   const struct map *passed);

/* The run's newest share that the job's disks and its mirror cannot make whole, if there is one. */
int resolve_newest_share(struct resolution *out, ckpt_run *run);

/* For a job that has found nothing to resume from: refuses if its disks have a checkpoint that the
 * mirror has left behind. */
int resolve_check_none_set_aside(ckpt_run *run);

/* For a call that one rank makes on its own disk: the address by which that knows the checkpoint,
 * from mem_alloc. On node-local disks it may be the save in flight, for whose share it waits. */
char *run_disk_address(ckpt_run *run, const char *ref);

/* Where metrics and attachments for that address go: this rank's disk, or the mirror if only that
 * has the checkpoint. */
int run_store_to_edit(ckpt_store **out, ckpt_run *run, char *address);

/* For a save on several nodes, whose disks cannot each resolve the base for themselves. */
int resolve_base_for_nodes(ckpt_run *run, struct save_request *request);

/* Sets a save's base if the mirror alone has it, as after a resume on an empty disk; there the
 * save's copy keeps it alive. Any other base is left for the begin record to resolve and pin. */
void resolve_mirrored_base(ckpt_run *run, struct save_request *request);

static inline const struct list_item *resolution_item(const struct resolution *resolution)
{
    return resolution->list ? resolution->list->checkpoints.items : NULL;
}

void resolution_free(struct resolution *resolution);

#endif
