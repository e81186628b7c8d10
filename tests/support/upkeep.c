#include "tests/support/upkeep.h"

#include "base/map.h"
#include "engine/log/snapshot.h"
#include "engine/store/store.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdlib.h>

enum {
    STEP_BYTES = 64 << 10 /* the least that is reused */
};

void upkeep_check_text(const char *got, const char *wanted, const char *file, int line)
{
    if (strcmp(got, wanted) != 0)
        cr_assert_fail("%s:%d: got \"%s\", not \"%s\"", file, line, got, wanted);
}

ckpt_run *open_job(ckpt_store *store, const char *name, const ckpt_rule *rules, size_t count)
{
    return fixture_run_with(store, name, (ckpt_run_options){.rules = rules, .rule_count = count});
}

void reopen(ckpt_store **store, const char *folder)
{
    ckpt_store_close(*store);
    *store = fixture_store(folder);
}

ckpt_piece step_tensor(int64_t step)
{
    return fixture_tensor("w", STEP_BYTES, (uint64_t)step);
}

int save_with(ckpt_run *run, int64_t step, ckpt_save_options options)
{
    options.struct_size = sizeof options;
    ckpt_piece w = step_tensor(step);
    return ckpt_run_save(run, step, &w, 1, &options);
}

int save_step(ckpt_run *run, int64_t step)
{
    return save_with(run, step, (ckpt_save_options){0});
}

int save_loss(ckpt_run *run, int64_t step, double loss)
{
    return save_with(
        run, step, (ckpt_save_options){.metrics = &(ckpt_metric){"loss", loss}, .metric_count = 1});
}

int load_step(ckpt_store *store, const char *address, int64_t step)
{
    ckpt_piece w = step_tensor(step);
    return fixture_compare(store, address, &w, 1);
}

void save_steps(ckpt_store *store, const char *run, int64_t first, int64_t last)
{
    ckpt_run *job = fixture_run(store, run);
    must_resume(job, NULL);
    for (int64_t step = first; step <= last; step++)
        expect_ok(save_step(job, step));
    expect_ok(ckpt_run_close(job));
}

int resume_step(int64_t *step, ckpt_run *run, const char *ref, ckpt_resume_mode mode)
{
    ckpt_piece w = step_tensor(-1);
    ckpt_resume_options options = {
        .struct_size = sizeof options, .mode = mode, .ref = ref, .pieces = &w, .piece_count = 1};
    ckpt_checkpoint *resumed;
    TRY(ckpt_run_resume(&resumed, run, &options));
    *step = resumed ? ckpt_checkpoint_info(resumed)->step : -1;
    ckpt_checkpoint_close(resumed);
    if (memcmp(w.data, step_tensor(*step).data, w.size) != 0)
        cr_assert_fail("resuming gave other bytes than those of step %" PRId64, *step);
    return CKPT_OK;
}

int64_t must_resume(ckpt_run *run, const char *ref)
{
    int64_t step = -1;
    expect_ok(resume_step(&step, run, ref, CKPT_RESUME_AUTO));
    return step;
}

int try_resolve(ckpt_store *store, const char *address)
{
    ckpt_list *list;
    TRY(ckpt_store_resolve(&list, store, address, 0));
    ckpt_list_free(list);
    return CKPT_OK;
}

int64_t step_of(ckpt_store *store, const char *address)
{
    ckpt_list *list;
    expect_ok(ckpt_store_resolve(&list, store, address, 0));
    int64_t step = ckpt_list_get(list, 0)->step;
    ckpt_list_free(list);
    return step;
}

const char *id_of(ckpt_store *store, const char *address)
{
    ckpt_list *list;
    expect_ok(ckpt_store_resolve(&list, store, address, CKPT_LIST_REMOVED));
    const char *id = scratch_format("%s", ckpt_list_get(list, 0)->id);
    ckpt_list_free(list);
    return id;
}

const char *file_of(ckpt_store *store, const char *folder, const char *address, const char *name)
{
    struct fixture_files files =
        fixture_objects(folder, scratch_format("%s/%s", id_of(store, address), name));
    cr_assert(files.count > 0, "%s has no %s", address, name);
    return files.paths[0];
}

const char *record_path(const char *folder, uint64_t number)
{
    return scratch_path(scratch_format("%s/%s", folder, key_of_record(number).text));
}

static void put_value(struct buffer *out, const ckpt_value *value)
{
    if (value->type == CKPT_VALUE_INTEGER)
        buffer_printf(out, "%" PRId64, value->integer);
    else if (value->type == CKPT_VALUE_REAL)
        buffer_printf(out, "%g", value->real);
    else
        buffer_printf(out, "%s", value->text ? value->text : "-");
}

static const char *keep_text(struct buffer *text)
{
    const char *kept = scratch_format("%s", buffer_text(text));
    buffer_free(text);
    return kept;
}

const char *table_text(const ckpt_table *table, const char *columns)
{
    const char *wanted = columns ? scratch_format(" %s ", columns) : NULL;
    struct buffer text = {0};
    for (size_t row = 0; row < ckpt_table_rows(table); row++) {
        const char *separator = row ? "; " : "";
        for (size_t column = 0; column < ckpt_table_columns(table); column++) {
            if (wanted &&
                !strstr(wanted, scratch_format(" %s ", ckpt_table_column_name(table, column))))
                continue;
            buffer_printf(&text, "%s", separator);
            put_value(&text, ckpt_table_get(table, row, column));
            separator = "|";
        }
    }
    return keep_text(&text);
}

const char *query_text(ckpt_store *store, const char *sql)
{
    ckpt_table *table;
    expect_ok(ckpt_store_query(&table, store, sql));
    const char *text = table_text(table, NULL);
    ckpt_table_free(table);
    return text;
}

const char *take_warnings(ckpt_store *store)
{
    struct buffer text = {0};
    for (char line[1024]; ckpt_store_next_warning(store, line, sizeof line);)
        buffer_printf(&text, "%s\n", line);
    return keep_text(&text);
}

int finish_report(const char **report, ckpt_op *op, const char *columns)
{
    ckpt_op_wait(op, CKPT_FOREVER);
    if (report)
        *report = ckpt_op_report(op) ? table_text(ckpt_op_report(op), columns) : "";
    return fixture_finish(op);
}

int collect(const char **report, ckpt_store *store, int64_t silent_ms)
{
    ckpt_op *op;
    TRY(ckpt_store_gc(&op, store, &(ckpt_gc_options){sizeof(ckpt_gc_options), silent_ms}));
    return finish_report(report, op, "action");
}

int verify(const char **report, ckpt_store *store, const char *address)
{
    ckpt_op *op;
    TRY(ckpt_store_verify(&op, store, address));
    return finish_report(report, op, "run step entry");
}

int repair(const char **report, ckpt_store *store, ckpt_store *donor)
{
    ckpt_op *op;
    TRY(ckpt_store_repair(&op, store, donor));
    return finish_report(report, op, "action step");
}

int sync_stores(ckpt_store *from, ckpt_store *to, const char *only)
{
    ckpt_op *op;
    TRY(ckpt_store_sync(&op, from, to, &only, only != NULL));
    return fixture_finish(op);
}

int sync_with(const char **report, ckpt_store *from, ckpt_store *to, const char *only,
              ckpt_sync_options options)
{
    ckpt_op *op;
    options.struct_size = sizeof options;
    TRY(ckpt_store_sync_with(&op, from, to, &only, only != NULL, &options));
    return finish_report(report, op, "action step");
}

static int look_and_write_snapshot(void *io, struct state *state)
{
    snapshot_write(state, io);
    return CKPT_OK;
}

void take_snapshot(ckpt_store *store)
{
    expect_ok(log_look(&store->log, look_and_write_snapshot, store->storage, NULL));
}

static int need(struct map *keys, struct object_key key)
{
    return map_mark(keys, key.text, strlen(key.text));
}

static int need_objects_of(struct map *keys, const struct checkpoint_state *checkpoint)
{
    if (!checkpoint_exists(checkpoint))
        return CKPT_OK;
    TRY(need(keys, key_of_root(checkpoint->references.save)));
    for (uint32_t rank = 0; rank < checkpoint->summary.world_size; rank++)
        TRY(need(keys, key_of_part(checkpoint->references.save, rank)));
    for (size_t i = 0; i < checkpoint->references.pack_count; i++)
        TRY(need(keys, key_of_pack(checkpoint->references.packs[i].id)));
    return CKPT_OK;
}

static int look_for_needed(void *keys, struct state *state)
{
    TRY(state_open_all(state));
    VEC_EACH (slot, &state->runs) {
        VEC_EACH (checkpoint, &(*slot)->run.checkpoints) {
            TRY(need(keys, key_of_metadata((*slot)->run.name, checkpoint->references.save)));
            TRY(need_objects_of(keys, checkpoint));
        }
        VEC_EACH (attached, &(*slot)->run.attachments)
            TRY(need_objects_of(keys, attached));
        VEC_EACH (held, &(*slot)->run.held_saves) {
            TRY(need(keys, key_of_metadata((*slot)->run.name, held->references.save)));
            TRY(need_objects_of(keys, held));
        }
    }
    return CKPT_OK;
}

/* Hidden files and empty folders count as garbage too. */
static int find_unneeded(const char *folder, const char *key, const struct map *needed)
{
    if (map_get(needed, key, strlen(key)))
        return CKPT_OK;
    struct dirent **names = NULL;
    int count = scandir(scratch_format("%s/%s", folder, key), &names, NULL, alphasort);
    int rc = count <= 2 && strchr(key, '/') ? fail(CKPT_EEXISTS, "%s is garbage", key) : CKPT_OK;
    for (int i = 0; i < count; i++) {
        const char *name = names[i]->d_name;
        if (rc == CKPT_OK && strcmp(name, ".") != 0 && strcmp(name, "..") != 0)
            rc = find_unneeded(folder, scratch_format("%s/%s", key, name), needed);
        free(names[i]);
    }
    free(names);
    return rc;
}

int find_garbage(ckpt_store *store, const char *path)
{
    struct map needed = {0};
    int rc = log_look(&store->log, look_for_needed, &needed, NULL);
    if (rc == CKPT_OK)
        rc = find_unneeded(path, "saves", &needed);
    if (rc == CKPT_OK)
        rc = find_unneeded(path, "metadata", &needed);
    map_free(&needed);
    return rc;
}

void expect_whole_and_clean(const char *folder)
{
    ckpt_store *store = fixture_store(folder);
    expect_ok(verify(NULL, store, NULL));
    expect_ok(find_garbage(store, scratch_path(folder)));
    ckpt_store_close(store);
}
