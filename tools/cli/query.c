/* The commands that ask the library for a table: diff, du and sql. */
#include "tools/cli/command.h"
#include "tools/cli/grid.h"
#include "tools/cli/progress.h"
#include "tools/cli/rows.h"
#include "tools/cli/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static bool differs(const ckpt_table *table, size_t row)
{
    return !row_is(table, row, "change", "same");
}

static void print_diff(const ckpt_table *table, bool all)
{
    size_t rows = ckpt_table_rows(table);
    uint64_t bytes = 0;
    uint64_t changed = 0;
    for (size_t row = 0; row < rows; row++) {
        bytes += (uint64_t)row_integer(table, row, "bytes");
        changed += (uint64_t)row_integer(table, row, "changed_bytes");
    }
    rows_print_report(table, all ? NULL : differs);
    printf("Entries that differ: %zu of %zu (%s of %s)\n",
           rows - rows_matching(table, "change", "same"), rows, show_size(changed).text,
           show_size(bytes).text);
}

static int run_diff(struct invocation *invocation)
{
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    NEED(check(
        ckpt_checkpoint_open(&invocation->checkpoint, invocation->store, invocation->operands[1])));
    NEED(check(ckpt_checkpoint_open(&invocation->other_checkpoint, invocation->store,
                                    invocation->operands[2])));
    if (flag_given(invocation->line, OPT_VALUES)) {
        catch_interrupts();
        NEED(check(ckpt_checkpoint_diff_values(&invocation->op, invocation->checkpoint,
                                               invocation->other_checkpoint)));
        NEED(await_operation(&(ckpt_progress){0}, invocation->op, "Comparing"));
    } else {
        NEED(check(ckpt_checkpoint_diff(&invocation->table, invocation->checkpoint,
                                        invocation->other_checkpoint)));
    }
    const ckpt_table *rows = invocation->op ? ckpt_op_report(invocation->op) : invocation->table;
    if (invocation->json)
        rows_print_json(rows);
    else
        print_diff(rows, flag_given(invocation->line, OPT_ALL));
    return DONE;
}

const struct command diff_command = {
    .name = "diff",
    .operands = "STORE RUN@REF RUN@REF",
    .fewest = 3,
    .most = 3,
    .options = TAKES(VALUES) | TAKES(ALL) | TAKES(FORCE),
    .summary = "Show which tensors differ between two checkpoints",
    .details = "Without --values, only manifests are read. RELATIVE DIFF is the norm of the\n"
               "difference over that of the first checkpoint. The table leaves out unchanged\n"
               "entries by default; JSON has them all.",
    .example = "ckpts sft@100 sft@latest",
    .run = run_diff,
};

static void print_usage(const ckpt_table *table)
{
    static const char *const sizes[][2] = {{"LOGICAL", "logical_bytes"}, {"STORED", "stored_bytes"},
                                           {"SHARED", "shared_bytes"},   {"DEAD", "dead_bytes"},
                                           {"HELD", "held_bytes"},       {"ON DISK", "disk_bytes"}};
    const size_t size_count = sizeof sizes / sizeof *sizes;
    struct grid out = {0};
    grid_column(&out, "RUN", LEFT);
    grid_column(&out, "CHECKPOINTS", RIGHT);
    for (size_t i = 0; i < size_count; i++)
        grid_column(&out, sizes[i][0], RIGHT);
    for (size_t row = 0; row < ckpt_table_rows(table); row++) {
        const char *run = row_text(table, row, "run");
        grid_text(&out, run ? run : "(whole store)");
        grid_cell(&out, "%" PRId64, row_integer(table, row, "checkpoints"));
        for (size_t i = 0; i < size_count; i++)
            grid_text(&out, show_size((uint64_t)row_integer(table, row, sizes[i][1])).text);
    }
    grid_finish(&out);
}

static void print_held_saves(const ckpt_table *table)
{
    for (size_t row = 0; row < ckpt_table_rows(table); row++) {
        const char *run = row_text(table, row, "run"), *next = row_text(table, row, "held_saves");
        for (; next; next = strchr(next + 1, ' ')) {
            char *end;
            long long step = strtoll(next, &end, 10);
            say(stdout, "Held: step %lld of %s, which 'chunkpoint rm' takes as %s@" SHORT_ID, step,
                run, run, end + 1);
        }
    }
}

static void print_old_versions(const ckpt_table *table)
{
    int64_t bytes = row_integer(table, ckpt_table_rows(table) - 1, "old_version_bytes");
    if (bytes > 0)
        say(stdout,
            "Old versions: %s of ON DISK, which a lifecycle rule with NoncurrentVersionExpiration "
            "frees",
            show_size((uint64_t)bytes).text);
}

static int run_du(struct invocation *invocation)
{
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    NEED(check(ckpt_store_usage(&invocation->table, invocation->store)));
    if (invocation->json) {
        rows_print_json(invocation->table);
        return DONE;
    }
    print_usage(invocation->table);
    print_held_saves(invocation->table);
    print_old_versions(invocation->table);
    return DONE;
}

const struct command du_command = {
    .name = "du",
    .operands = "STORE",
    .fewest = 1,
    .most = 1,
    .summary = "Show the space that each run takes",
    .details =
        "LOGICAL is the size of the checkpoints as plain files, and STORED what they need\n"
        "here. Other runs also use the SHARED part. Nothing needs DEAD bytes. HELD bytes are\n"
        "of saves that were written whole but not committed, which a resume may adopt.\n"
        "ON DISK adds saves under way, and for the whole store its log, its catalog, and the\n"
        "old versions that a versioned bucket keeps.",
    .example = "ckpts",
    .run = run_du,
};

static int print_catalog_path(struct invocation *invocation)
{
    const char *path = NULL;
    NEED(check(ckpt_store_catalog_path(&path, invocation->store)));
    if (!invocation->json) {
        say(stdout, "%s", path);
        return DONE;
    }
    struct emitter emitter = {0};
    emit_open(&emitter, NULL, '{');
    emit_text(&emitter, "path", path);
    emit_close(&emitter, '}');
    return DONE;
}

static int run_sql(struct invocation *invocation)
{
    const char *query = invocation->operands[1];
    bool csv = flag_given(invocation->line, OPT_CSV);
    if (flag_given(invocation->line, OPT_CATALOG) == (query != NULL))
        return misused("sql needs either a QUERY or --catalog");
    if (csv && (invocation->json || !query))
        return misused("--csv does not go with %s", query ? "--json" : "--catalog");
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    if (!query)
        return print_catalog_path(invocation);
    NEED(check(ckpt_store_query(&invocation->table, invocation->store, query)));
    if (invocation->json)
        rows_print_json(invocation->table);
    else if (csv)
        rows_print_csv(invocation->table);
    else
        rows_print_exact(invocation->table);
    return DONE;
}

const struct command sql_command = {
    .name = "sql",
    .operands = "STORE QUERY",
    .fewest = 1,
    .most = 2,
    .options = TAKES(CSV) | TAKES(CATALOG),
    .summary = "Query the catalog",
    .details = "QUERY is one SQLite statement that only reads. The views include checkpoints,\n"
               "metrics, best, tags, runs and policies.",
    .example = "ckpts \"SELECT run, step, value FROM best WHERE rank = 1 ORDER BY value\"",
    .run = run_sql,
};
