/* What is known of a checkpoint apart from its contents: its step, ancestry, metrics, tags and
 * metadata. Also the rules for the names of runs, tags and metrics. */
#ifndef ENGINE_MANIFEST_SUMMARY_H
#define ENGINE_MANIFEST_SUMMARY_H

#include "engine/manifest/nan_note.h"
#include "engine/object/ids.h"

struct metric_set {
    const ckpt_metric *items; /* sorted by name, each name once */
    size_t count;
};

struct label_list {
    const char **items;
    size_t count;
};

/* Which node's share of a checkpoint a manifest is. With a count of 0 it is the whole. */
struct node_share {
    uint32_t index, count;
    uint32_t part_count; /* of all the shares together */
    uint64_t balance;    /* of its parts; those of all the shares add up to 0 */
};

/* Strings here are never NULL; "" means none. */
struct summary {
    struct uid id;
    struct uid parent; /* for an attachment, the checkpoint that it belongs to */
    struct uid base;
    /* The first checkpoint of its run's history, wherever that was; none in format 1. */
    struct uid lineage;
    struct uid fuller; /* an earlier checkpoint that has top-level parts which this one lacks */
    struct uid claim;  /* the save that claimed its generation; none unless a job saved it */
    struct node_share share;
    const char *base_run;
    const char *attachment; /* its name, if this is one */
    int64_t step;
    uint64_t generation;
    uint32_t revision; /* how many checkpoints of this generation and step came before it */
    uint32_t world_size;
    bool best_only;
    bool claims_at_commit;    /* its generation, so its beginning has fenced nobody */
    bool is_late;             /* a drain or a later job sent it to this mirror */
    bool has_metadata_object; /* otherwise its commit record has any metadata, as in format 1 */
    int64_t created_ms;
    uint64_t logical_bytes, new_bytes;
    /* A checkpoint at least this many steps earlier shares none of its chains. 0 if it has none. */
    uint64_t reach;
    struct nan_note nans;
    struct metric_set metrics;
};

static inline bool summary_is_share(const struct summary *summary)
{
    return summary->share.count > 0;
}

/* A summary with the rest of what its save said. A root manifest and a commit record each hold one.
 */
struct description {
    const char *run;
    struct summary summary;
    struct label_list tags;
    const char *metadata;
};

/* `what` is a noun for the message, such as "a metric". */
int label_check(const char *label, const char *what);
int run_name_check(const char *name);
int tag_check(const char *tag);
int metadata_check(const char *json);

/* These check what a caller gave, and copy it. Of two values for one metric the later counts. */
int metrics_copy(struct metric_set *out, const ckpt_metric *given, size_t count,
                 struct arena *arena);
int tags_copy(struct label_list *out, const char *const *given, size_t count, struct arena *arena);

/* Adds `more` to `into`, replacing values. The result lives in `arena`. */
int metrics_merge(struct metric_set *into, struct metric_set more, struct arena *arena);
const ckpt_metric *metrics_find(struct metric_set metrics, const char *name);

/* Whether `all` has this metric, or each of these, with the same value. */
bool metrics_have(struct metric_set all, const ckpt_metric *metric);
bool metrics_include(struct metric_set all, struct metric_set some);
bool labels_contain(struct label_list labels, const char *label);

void metrics_encode(struct buffer *out, struct metric_set metrics);
struct metric_set metrics_decode(struct cursor *in, struct arena *arena);
void labels_encode(struct buffer *out, struct label_list labels);
struct label_list labels_decode(struct cursor *in, struct arena *arena);

int summary_copy(struct summary *out, const struct summary *summary, struct arena *arena);
void summary_encode(struct buffer *out, const struct summary *summary);
void summary_decode(struct cursor *in, struct summary *summary, struct arena *arena);
void description_encode(struct buffer *out, const struct description *description);
void description_decode(struct cursor *in, struct description *description, struct arena *arena);

#endif
