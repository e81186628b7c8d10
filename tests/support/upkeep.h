/* Short ways to make a history of small checkpoints and to read reports on it as text. */
#ifndef TESTS_SUPPORT_UPKEEP_H
#define TESTS_SUPPORT_UPKEEP_H

#include "tests/support/fixture.h"

#define expect_text(got, wanted) upkeep_check_text((got), (wanted), __FILE__, __LINE__)
void upkeep_check_text(const char *got, const char *wanted, const char *file, int line);

#define RULE(kind, count, metric, from)              \
    {                                                \
        sizeof(ckpt_rule), kind, count, metric, from \
    }
#define LAST(count) RULE(CKPT_KEEP_LAST, count, NULL, 0)
#define LOWEST(metric, count) RULE(CKPT_KEEP_LOWEST, count, metric, 0)
#define HIGHEST(metric, count) RULE(CKPT_KEEP_HIGHEST, count, metric, 0)

/* Two arguments: an array of these rules, and their count. */
#define RULES(...) \
    (ckpt_rule[]){__VA_ARGS__}, sizeof((ckpt_rule[]){__VA_ARGS__}) / sizeof(ckpt_rule)

ckpt_run *open_job(ckpt_store *store, const char *name, const ckpt_rule *rules, size_t count);

/* Closing waits for background cleanup, and the new handle reads the store afresh. */
void reopen(ckpt_store **store, const char *folder);

/* The tensor "w" that these helpers save at a step. */
ckpt_piece step_tensor(int64_t step);
int save_with(ckpt_run *run, int64_t step, ckpt_save_options options);
int save_step(ckpt_run *run, int64_t step);
int save_loss(ckpt_run *run, int64_t step, double loss);
int load_step(ckpt_store *store, const char *address, int64_t step);

/* Saves steps `first` to `last` as a job of its own, resuming if it can. */
void save_steps(ckpt_store *store, const char *run, int64_t first, int64_t last);

/* Resumes, checks the bytes, and sets `*step` (to -1 after a fresh start). */
int resume_step(int64_t *step, ckpt_run *run, const char *ref, ckpt_resume_mode mode);
int64_t must_resume(ckpt_run *run, const char *ref);

int try_resolve(ckpt_store *store, const char *address);
int64_t step_of(ckpt_store *store, const char *address);
const char *id_of(ckpt_store *store, const char *address);

/* The first file with `name` in its key among those that a checkpoint's own save wrote. */
const char *file_of(ckpt_store *store, const char *folder, const char *address, const char *name);
const char *record_path(const char *folder, uint64_t number);

/* The named columns, or with NULL all, as "a|b; c|d". A null is "-". */
const char *table_text(const ckpt_table *table, const char *columns);
const char *query_text(ckpt_store *store, const char *sql);
const char *take_warnings(ckpt_store *store); /* a line for each */

/* These wait, and give the status with its message. `*report` gets `columns` if it is not NULL. */
int finish_report(const char **report, ckpt_op *op, const char *columns);
int collect(const char **report, ckpt_store *store, int64_t silent_ms);  /* action */
int verify(const char **report, ckpt_store *store, const char *address); /* run, step, entry */
int repair(const char **report, ckpt_store *store, ckpt_store *donor);   /* action, step */

int sync_stores(ckpt_store *from, ckpt_store *to, const char *only); /* NULL for everything */
int sync_with(const char **report, ckpt_store *from, ckpt_store *to, const char *only,
              ckpt_sync_options options); /* action, step */
void take_snapshot(ckpt_store *store);

/* Fails, naming it, if the saves of the store at `path` hold what no live or held one uses. */
int find_garbage(ckpt_store *store, const char *path);

/* The store verifies, and has no such garbage. */
void expect_whole_and_clean(const char *folder);

#endif
