/* Changing checkpoints, upkeep, and questions about a store. Include chunkpoint.h. */
#ifndef CHUNKPOINT_MANAGE_H
#define CHUNKPOINT_MANAGE_H

#include <chunkpoint/store.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Changing checkpoints ---- */

/* Adds or replaces metrics. A removed checkpoint takes them too, by step or id. If the run has a
 * CKPT_KEEP_UNMEASURED rule for one of them, its policy is then applied. */
CKPT_API int ckpt_store_set_metrics(ckpt_store *store, const char *address,
                                    const ckpt_metric *metrics, size_t count);

/* A tag names one checkpoint of its run, so tagging another moves it. It is not a number, "latest"
 * or "best", and has no ':' or '@'. */
CKPT_API int ckpt_store_tag(ckpt_store *store, const char *address, const char *tag);
CKPT_API int ckpt_store_untag(ckpt_store *store, const char *address, const char *tag);

enum {
    CKPT_REMOVE_TAGGED = 1 << 0,     /* remove it although it is tagged */
    CKPT_REMOVE_EVERYWHERE = 1 << 1, /* from the run's mirror too, and so from its other disks */
    CKPT_REMOVE_LOCAL_ONLY = 1 << 2  /* leave the mirror's copy, from which a job may resume */
};

/* Removes a checkpoint, even on a full disk; its space comes back in the background. A base in use
 * is refused. A step or an id may also name a held save. A run that has a mirror needs one of the
 * last two flags. */
CKPT_API int ckpt_store_remove(ckpt_store *store, const char *address, unsigned flags);

/* Removes the runs that a name or a pattern matches, with their metrics, metadata, attachments and
 * policies, and cleans up after them. Their jobs can save no more, and the names are free again.
 * It takes the same flags, and removes none if any is refused, as one is that has the base of a run
 * that stays. Report: run, checkpoints, attachments, logical_bytes, mirror. */
CKPT_API int ckpt_store_remove_run(ckpt_op **op, ckpt_store *store, const char *run,
                                   unsigned flags);

/* Removes the attachment of this name. */
CKPT_API int ckpt_store_detach(ckpt_store *store, const char *address, const char *name);

enum {
    CKPT_PRUNE_DRY_RUN = 1 << 0
};

/* Applies the policy of a run, of a pattern's runs, or with NULL of every run.
 * Columns: run, step, id, action ("keep" or "remove"), kept_by (the rules, or null). */
CKPT_API int ckpt_store_prune(ckpt_table **table, ckpt_store *store, const char *run,
                              unsigned flags);

/* ---- Upkeep ---- */

typedef struct ckpt_gc_options {
    uint32_t struct_size;
    /* Give up on a save that has been silent for this long; default: the time that it asked for.
     * One that is written whole is held, and otherwise a writer that is still alive fails cleanly.
     */
    int64_t silent_ms;
} ckpt_gc_options;

#define CKPT_GC_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_gc_options)

/* Deletes what no checkpoint, reader, or open or held save needs. It is safe beside any other use
 * of the store. A folder that cannot be cleaned is passed over, and gives its error at the end.
 * Report: action ("deleted", "aborted", "open", "held", "unknown" or "failed"), save, objects,
 * bytes. */
CKPT_API int ckpt_store_gc(ckpt_op **op, ckpt_store *store, const ckpt_gc_options *options);

/* Checks every chunk of a checkpoint against its hashes, or with NULL the whole store and its log.
 * Damage is recorded in the store and gives CKPT_ECORRUPT; a mark is cleared if the bytes are back.
 * A check of the whole store also compares the catalog with the log, and rebuilds it with a warning
 * if they differ. Report, a row for each finding: run, step, id, entry, object, problem. */
CKPT_API int ckpt_store_verify(ckpt_op **op, ckpt_store *store, const char *address);

/* Rebuilds a damaged log from the manifests, then repairs damaged checkpoints with good copies of
 * their chunks from this store or from `donor`, which may be NULL. Damage that remains gives
 * CKPT_ECORRUPT. Report: action, run, step, id, detail. */
CKPT_API int ckpt_store_repair(ckpt_op **op, ckpt_store *store, ckpt_store *donor);

enum {
    CKPT_SYNC_PRUNE = 1 << 0 /* afterwards, apply the destination's policy to the selected runs */
};

typedef struct ckpt_sync_options {
    uint32_t struct_size;
    uint32_t flags;
    const char *as; /* the name that the one selected run has in the destination */
} ckpt_sync_options;

#define CKPT_SYNC_OPTIONS_INIT CKPT_STRUCT_INIT(ckpt_sync_options)

/* Copies checkpoints that `destination` lacks or has lost, with their ids, order, bases, metrics,
 * tags and attachments. Each of `selection` is a run or a "RUN@REF", where a pattern stands for
 * each of its runs; none means everything. A whole run that is new there gets its policy too. Only
 * missing chunks are sent, each checked against its SHA-256, and what an interrupted sync has sent
 * is not sent again.
 *
 * It removes nothing, and skips what the destination has itself removed unless that is named or is
 * a base. A run there of the same name and another history gives CKPT_ECONFLICT. A damaged
 * checkpoint is passed over, and gives CKPT_ECORRUPT at the end. Report: action ("copied",
 * "restored", "updated", "skipped", "damaged" or "removed"), run, step, id, attachment, sent_bytes.
 */
CKPT_API int ckpt_store_sync(ckpt_op **op, ckpt_store *source, ckpt_store *destination,
                             const char *const *selection, size_t count);
CKPT_API int ckpt_store_sync_with(ckpt_op **op, ckpt_store *source, ckpt_store *destination,
                                  const char *const *selection, size_t count,
                                  const ckpt_sync_options *options);

/* ---- Questions ---- */

/* Compares two checkpoints from their manifests, and reads only chunks that were stored apart under
 * one checksum. Columns: name, kind, rank, change, bytes, changed_bytes. `change` is "same",
 * "changed", "added", "removed", "reshaped" (dtype or shape) or "resharded" (cut differently, so
 * some bytes cannot be compared; they count as changed). */
CKPT_API int ckpt_checkpoint_diff(ckpt_table **table, ckpt_checkpoint *from, ckpt_checkpoint *to);

/* The same, and reads the tensors that differ and have one shape, whatever their dtypes, through a
 * window of 64 MiB. That settles "resharded", and another dtype alone is "retyped". The report has
 * those columns, and changed_values, max_diff, diff_norm (the L2 norm of the difference) and
 * relative_diff (that over the norm of `from`), which are null for other entries. Two NaN count as
 * equal. */
CKPT_API int ckpt_checkpoint_diff_values(ckpt_op **op, ckpt_checkpoint *from, ckpt_checkpoint *to);

/* Reads every tensor, and holds none. Report, in the order of the entries: name, kind, rank, norm
 * (L2), min, max, mean, nans, infinities. The four are of the finite values, and null without any
 * or for a dtype narrower than a byte. A complex tensor has only a norm, and counts its parts. */
CKPT_API int ckpt_checkpoint_stats(ckpt_op **op, ckpt_checkpoint *checkpoint);

/* A checkpoint's relatives. Columns: relation, run, step, id, state; only `id` is known of one that
 * the store lacks. `relation` is "parent" for what it continued from; "origin" for what its run was
 * forked from, and then that one's run, and so on; "base"; and "fork" for the first checkpoint of
 * each run that was forked from it. */
CKPT_API int ckpt_store_lineage(ckpt_table **table, ckpt_store *store, const char *address);

/* Space by run, and in a last row whose run is null for the whole store. It counts only bytes that
 * are present. Columns:
 *
 *     run, checkpoints
 *     logical_bytes  the checkpoints as plain files
 *     stored_bytes   what they need here
 *     shared_bytes   the part of that which other runs need too
 *     dead_bytes     what ended saves left, and nothing needs
 *     held_bytes     what only held saves need; such a save is written whole, and has no outcome
 *     disk_bytes     stored, dead and held bytes, and those of saves under way
 *     held_saves     "STEP:ID" for each of a run's, with spaces between, or null
 *     old_version_bytes  what a versioned bucket keeps of removed and replaced objects; null for
 *                    a run, and with a warning if they cannot be listed
 *
 * The last row adds old versions, what removed runs have left, unknown saves, metadata, the log,
 * its snapshots, and the catalog if it lies in the store. A backend's hidden files are not counted.
 */
CKPT_API int ckpt_store_usage(ckpt_table **table, ckpt_store *store);

/* The size of the live checkpoints after each change, as the log has it. Columns: time_ms,
 * logical_bytes, stored_bytes, which counts their packs whole, dead bytes included. */
CKPT_API int ckpt_store_history(ckpt_table **table, ckpt_store *store);

/* Runs one read-only SQL statement on the catalog, after bringing it up to date. Its views are the
 * interface; tables whose names start with '_' may change in any release. */
CKPT_API int ckpt_store_query(ckpt_table **table, ckpt_store *store, const char *sql);

/* The same, with a value for each of the statement's parameters. */
CKPT_API int ckpt_store_query_with(ckpt_table **table, ckpt_store *store, const char *sql,
                                   const ckpt_value *values, size_t count);

/* Brings the catalog up to date and gives its file, for other SQLite clients. The store owns the
 * text. */
CKPT_API int ckpt_store_catalog_path(const char **path, ckpt_store *store);

#ifdef __cplusplus
}
#endif
#endif
