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
    bool has_diverged; /* its line is not the one that the run's mirror has gone on with */
    bool is_discarded; /* it was removed here and everywhere */
    int64_t removed_ms;
    uint64_t metadata_at; /* the record that gave it metadata, or 0 if it has none */
    uint64_t added_at;    /* its first commit, which `references` forgets with a new manifest */
    uint64_t changed_at;
    struct object_ref root;
    struct pack_references references;
    char *metadata; /* owned; only a log that is not stored keeps it here, until the removal */
};

/* A generation that a begin record gave to the job whose checkpoints have this `claim`. */
struct granted_claim {
    struct uid claim;
    uint64_t generation;
};

/* A history that was removed with its run, until a checkpoint of it is committed again. */
struct erased_history {
    struct uid lineage;
    uint64_t generation; /* the run's, after that */
    bool discards;       /* the disks that this store mirrors are to remove it too */
};

struct run_tag {
    const char *name;
    struct uid id;
    int64_t at_ms; /* when it was given or deleted, which decides between the disks of nodes */
};

struct run_tags {
    VEC_MEMBERS(struct run_tag);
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
    enum policy_source policy_source;
    uint64_t policy_at; /* the record that set the policy, and its time */
    int64_t policy_ms;
    const char *mirror; /* its address, or NULL */
    VEC(struct granted_claim) claims;
    enum job_policy_state job_policy_state;
    struct policy job_policy;                 /* the last that a job asked for */
    VEC(struct checkpoint_state) checkpoints; /* by generation, step, revision and commit */
    VEC(struct checkpoint_state) attachments;
    VEC(struct checkpoint_state) held_saves; /* each has a root, and no outcome from its writer */
    struct run_tags tags;                    /* by name */
    struct run_tags deleted_tags;            /* until their names are used again */
    VEC(struct pack_references) retiring;    /* removed, replaced or aborted, and not yet swept */
    VEC(struct uid) swept;                   /* the saves that went before those */

    /* The last record that removed a run of this name, or 0, and the generation that it left. Only
     * those, the claims and the lists for cleanup outlast it. */
    uint64_t erased_at, erased_generation;
    VEC(struct erased_history) erased;
};

/* The names of the attachments that hold what has arrived of their parent: what an interrupted copy
 * has sent so far, and with a number after it, the share that one node has delivered. No caller can
 * give them, because they have a control character. */
#define UNFINISHED_COPY "\tunfinished copy"
#define DELIVERED_SHARE "\tshare "

static inline bool is_hidden_attachment(const struct summary *summary)
{
    return *summary->attachment == '\t';
}

static inline bool checkpoint_exists(const struct checkpoint_state *checkpoint)
{
    return checkpoint->state != CKPT_STATE_REMOVED;
}

const char *checkpoint_state_name(const struct checkpoint_state *checkpoint);

/* Finds a checkpoint or an attachment, removed or not. */
struct checkpoint_state *run_find(const struct run_state *run, struct uid id);
struct checkpoint_state *run_find_attachment(const struct run_state *run, struct uid owner,
                                             const char *name);
struct checkpoint_state *run_find_held(const struct run_state *run, struct uid save);
const struct run_tag *run_find_tag(const struct run_state *run, const char *name);

struct erased_history *run_find_erased(const struct run_state *run, struct uid lineage);

/* The index at which a tag is, or would be. */
size_t run_tag_index(const struct run_state *run, const char *name);

/* A checkpoint that exists, or else a held share of it; NULL if there is neither. */
struct checkpoint_state *run_find_stored(const struct run_state *run, struct uid id);

/* 0 if none has been granted. */
uint64_t run_granted_generation(const struct run_state *run, struct uid claim);

/* Whether a checkpoint has a tag apart from those that are `moving` to another. */
bool run_stays_tagged(const struct run_state *run, struct uid id, struct label_list moving);

/* Copies a checkpoint's tags. */
int run_tags_of(struct label_list *out, const struct run_state *run, struct uid id,
                struct arena *arena);

/* Adds copies. */
int run_tags_copy(struct run_tags *out, const struct run_tags *tags, struct arena *arena);

void run_tags_encode(struct buffer *out, const struct run_tags *tags);
int run_tags_decode(struct cursor *in, struct run_tags *tags, struct arena *arena);

/* Whether one of these deletions, from another store, came after the tag was given. */
bool run_tag_is_deleted(const struct run_tag *tag, const struct run_tags *deleted);

/* Fills in a record that deletes the first such tag of the run, if it has one. */
int run_compose_untag(struct record *record, const struct run_state *run,
                      const struct run_tags *deleted);

/* These fill in a record and return true, unless the run has all that already. The first gives a
 * checkpoint the metrics and tags of a description, and leaves the record's `ids` to the caller.
 * The second gives the run those of the policies that are not NULL. */
bool run_compose_labels(struct record *record, const struct run_state *run,
                        const struct checkpoint_state *checkpoint,
                        const struct description *description);
bool run_compose_policy(struct record *record, const struct run_state *run,
                        const struct policy *policy, const struct policy *job_policy);

/* The last checkpoint that is not removed, and if `whole` not damaged either. */
const struct checkpoint_state *run_last(const struct run_state *run, bool whole);

/* Whether any checkpoint, removed or not, has a value for it. */
bool run_has_metric(const struct run_state *run, const char *metric);

/* Whether `a` sorts after `b` by generation, step and revision. */
bool summary_is_after(const struct summary *a, const struct summary *b);

/* That order, for anything that starts with a summary. */
int summary_compare(const void *a, const void *b);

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

int pack_references_copy(struct pack_references *references, const struct pack_ref *packs,
                         size_t count);

/* A failure leaves the run half changed, and fit only to be freed. */
int run_apply(struct run_state *run, const struct record *record);

/* Forgets the packs of what was retired up to record `swept`. */
int run_forget_swept(struct run_state *run, uint64_t swept);

void run_encode(struct buffer *out, const struct run_state *run);
int run_decode(struct run_state *run, struct cursor in);
void run_free(struct run_state *run);

#endif
