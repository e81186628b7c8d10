/* What is known of a checkpoint apart from its contents, and the rules for the words in it. */
#ifndef ENGINE_MANIFEST_SUMMARY_H
#define ENGINE_MANIFEST_SUMMARY_H

#include "engine/object/ids.h"

typedef struct metric_set {
    const ckpt_metric *items; /* sorted by name, each name once */
    size_t count;
} metric_set;

typedef struct label_list {
    const char **items;
    size_t count;
} label_list;

/* Strings here are never NULL; "" means none. */
typedef struct summary {
    uid id;
    uid parent; /* for an attachment, the checkpoint that it belongs to */
    uid base;
    uid lineage; /* the first checkpoint of its run's history, wherever that was; none in format 1
                  */
    uid fuller;  /* an earlier checkpoint that has top-level parts which this one lacks */
    const char *base_run;
    const char *attachment; /* its name, if this is one */
    int64_t step;
    uint64_t generation;
    uint32_t revision; /* how many checkpoints of this generation and step came before it */
    uint32_t world_size;
    bool best_only;
    bool claims; /* its commit claims its generation, so its beginning has fenced nobody */
    int64_t created_ms;
    uint64_t logical_bytes, new_bytes;
    metric_set metrics;
} summary;

/* A summary with the rest of what its save said. A root manifest and a commit record each hold one.
 */
typedef struct description {
    const char *run;
    summary facts;
    label_list tags;
    const char *metadata;
} description;

/* `what` is a noun for the message, such as "a metric". */
int label_check(const char *label, const char *what);
int run_name_check(const char *name);
int tag_check(const char *tag);
int metadata_check(const char *json);

/* These check what a caller gave, and copy it. Of two values for one metric the later counts. */
int metrics_copy(metric_set *out, const ckpt_metric *given, size_t count, arena *memory);
int tags_copy(label_list *out, const char *const *given, size_t count, arena *memory);

/* Adds `more` to `into`, replacing values. The result lives in `memory`. */
int metrics_merge(metric_set *into, metric_set more, arena *memory);
const ckpt_metric *metrics_find(metric_set metrics, const char *name);
bool labels_contain(label_list labels, const char *label);

void metrics_encode(buffer *out, metric_set metrics);
metric_set metrics_decode(cursor *in, arena *memory);
void labels_encode(buffer *out, label_list labels);
label_list labels_decode(cursor *in, arena *memory);

int summary_copy(summary *out, const summary *facts, arena *memory);
void summary_encode(buffer *out, const summary *facts);
void summary_decode(cursor *in, summary *facts, arena *memory);
void description_encode(buffer *out, const description *said);
void description_decode(cursor *in, description *said, arena *memory);

#endif
