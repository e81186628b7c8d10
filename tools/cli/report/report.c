/* The report command: collects a store_report, then writes the page. */
#include "tools/cli/command.h"
#include "tools/cli/report/page.h"
#include "tools/cli/text.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int write_file(const char *path, const struct store_report *report,
                      const struct ranking *ranking, const char *store_address)
{
    FILE *out = fopen(path, "we");
    if (!out)
        return failed("cannot write %s: %s", path, strerror(errno));
    page_write(out, report, ranking, store_address);
    bool whole = !ferror(out);
    if (fclose(out) == 0 && whole)
        return DONE;
    int status = failed("cannot write %s: %s", path, strerror(errno));
    /* A browser would show half a page as if it were all. Devices and links are not ours. */
    struct stat file;
    if (lstat(path, &file) == 0 && S_ISREG(file.st_mode))
        unlink(path);
    return status;
}

static void print_summary(const struct invocation *invocation, const char *path,
                          const struct store_report *report)
{
    if (!invocation->json) {
        say(stdout, "Wrote %s: %s in %s", path,
            show_count(report->checkpoint_count, "checkpoint").text,
            show_count(report->run_count, "run").text);
        return;
    }
    struct emitter emitter = {0};
    emit_open(&emitter, NULL, '{');
    emit_text(&emitter, "path", path);
    emit_integer(&emitter, "runs", (int64_t)report->run_count);
    emit_integer(&emitter, "checkpoints", (int64_t)report->checkpoint_count);
    emit_close(&emitter, '}');
}

static int run_report(struct invocation *invocation)
{
    const char *path = flag_text(invocation->line, OPT_OUTPUT);
    if (!path || !path[0])
        return misused("report needs -o FILE.html");
    for (size_t i = 1; i < invocation->operand_count; i++)
        if (strchr(invocation->operands[i], '@'))
            return misused("report takes whole runs, not '%s': --rank-by says what is best",
                           invocation->operands[i]);
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    struct store_report report;
    struct ranking ranking = {0};
    int status = store_report_collect(&report, invocation->store, invocation->operands + 1,
                                      invocation->operand_count - 1);
    if (status == DONE)
        status = ranking_collect(&ranking, &report, invocation->store,
                                 flag_text(invocation->line, OPT_RANK_BY));
    if (status == DONE) {
        store_report_finish(&report);
        status = write_file(path, &report, &ranking, invocation->operands[0]);
    }
    if (status == DONE)
        print_summary(invocation, path, &report);
    ranking_free(&ranking);
    store_report_free(&report);
    return status;
}

const struct command report_command = {
    .name = "report",
    .operands = "STORE [RUN]...",
    .fewest = 1,
    .most = SIZE_MAX,
    .options = TAKES(OUTPUT) | TAKES(RANK_BY),
    .summary = "Rank and draw runs in one HTML page",
    .details = "The page, which -o names, ranks the runs in a table of the settings that differ,\n"
               "and has a chart of all runs for each metric, then each run's checkpoints. RUN may\n"
               "be a pattern. Without --rank-by, the keep-best rule that most runs have ranks\n"
               "them. The page needs no network and runs no script.",
    .example = "ckpts 'sweep/*' -o report.html",
    .run = run_report,
};
