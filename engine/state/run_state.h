/* One run as the log has it: its checkpoints, tags and policy, and the objects that they hold. */
#ifndef ENGINE_STATE_RUN_STATE_H
#define ENGINE_STATE_RUN_STATE_H

#include "engine/state/record.h"

/* What one ended save keeps in storage: its manifest, and the packs that the manifest uses. */
struct pack_references {
    struct uid save;
    uint64_t since;         /* the record that committed it; 0 if it is held or was aborted */
    uint64_t until;         /* the record that retired it; 0 while it is live */
    struct pack_ref *packs; /* owned; dropped once cleanup has passed `until` */
    size_t pack_count;
};

/* A checkpoint, an attachment or a held save. A removed checkpoint stays, without its packs. */
struct checkpoint_state {
    struct summary summary;
    ckpt_state state;
    bool awaits_mirror;
    int64_t removed_ms;
    uint64_t metadata_at; /* the record that holds its metadata, or 0 if it has none */
    uint64_t added_at;    /* its first commit, which `references` forgets with a new manifest */
    uint64_t changed_at;
    struct object_ref root;
    struct pack_references references;
};

struct run_tag {
    const char *name;
    struct uid id;
};

enum job_policy_state {
    JOB_POLICY_NONE,
    JOB_POLICY_KNOWN,
    JOB_POLICY_UNRECORDED /* a snapshot of format 1 does not say */
};

struct run_state {
    struct arena arena;
    const char *name;
    uint64_t generation;
    bool has_policy; /* one has been set, if only an empty one */
    struct policy policy;
    enum job_policy_state job_policy_state;
    struct policy job_policy;                 /* the last that a job asked for */
    VEC(struct checkpoint_state) checkpoints; /* by generation, step, revision and commit */
    VEC(struct checkpoint_state) attachments;
    VEC(struct checkpoint_state) held_saves; /* each has a root, and no outcome from its writer */
    VEC(struct run_tag) tags;                /* by name */
    VEC(struct pack_references) retiring;    /* removed, replaced or aborted, and not yet swept */
    VEC(struct uid) swept;                   /* the saves that went before those */
};

/* The name of the attachment that holds what an interrupted copy of its parent has sent so far. No
 * caller can give it, because it has a control character. */
#define UNFINISHED_COPY "\tunfinished copy"

static inline bool checkpoint_exists(const struct checkpoint_state *checkpoint)
{
    return checkpoint->state != CKPT_STATE_REMOVED;
}

/* Finds a checkpoint or an attachment, removed or not. */
struct checkpoint_state *run_find(const struct run_state *run, struct uid id);
struct checkpoint_state *run_find_attachment(const struct run_state *run, struct uid owner,
                                             const char *name);
struct checkpoint_state *run_find_held(const struct run_state *run, struct uid save);
const struct run_tag *run_find_tag(const struct run_state *run, const char *name);

/* Whether a checkpoint has a tag apart from those that are `moving` to another. */
bool run_stays_tagged(const struct run_state *run, struct uid id, struct label_list moving);

/* The last checkpoint that is not removed, and if `whole` not damaged either. */
const struct checkpoint_state *run_last(const struct run_state *run, bool whole);

/* Whether any checkpoint, removed or not, has a value for it. */
bool run_has_metric(const struct run_state *run, const char *metric);

/* Whether `a` sorts after `b` by generation, step and revision. */
bool summary_is_after(const struct summary *a, const struct summary *b);

/* Whether committing `later` leaves no reason to hold a save. */
bool summary_supersedes(const struct summary *later, const struct summary *held);

/* The id that the run's history goes by in every store that has some of it; none for a new run. */
struct uid run_lineage(const struct run_state *run);

/* Whether a save has committed in this run, whatever became of the checkpoint. */
bool run_has_committed(const struct run_state *run, struct uid save);

/* Calls `visit` for each save of the run that has committed or been aborted, some of them twice. */
int run_each_ended_save(const struct run_state *run, int (*visit)(void *arg, struct uid save),
                        void *arg);
bool run_has_ended(const struct run_state *run, struct uid save);

/* A pack that some checkpoint of the run held when record `number` was appended, if a save that
 * began there is still open. */
const struct pack_ref *run_pack_held_at(const struct run_state *run, struct pack_id pack,
                                        uint64_t number);

/* A failure leaves the run half changed, and fit only to be freed. */
int run_apply(struct run_state *run, const struct record *record);

/* Forgets the packs of what was retired up to record `swept`. */
int run_forget_swept(struct run_state *run, uint64_t swept);

void run_encode(struct buffer *out, const struct run_state *run);
int run_decode(struct run_state *run, struct cursor in);
void run_free(struct run_state *run);

#endif
