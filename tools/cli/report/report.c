/* The report command: collects a store_report, then writes the page. */
#include "tools/cli/command.h"
#include "tools/cli/report/page.h"
#include "tools/cli/text.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int write_file(const char *path, const struct store_report *report,
                      const char *store_address)
{
    FILE *out = fopen(path, "we");
    if (!out)
        return failed("cannot write %s: %s", path, strerror(errno));
    page_write(out, report, store_address);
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
    NEED(open_store(&invocation->store, invocation, invocation->operands[0], 0));
    struct store_report report;
    int status = store_report_collect(&report, invocation->store);
    if (status == DONE)
        status = write_file(path, &report, invocation->operands[0]);
    if (status == DONE)
        print_summary(invocation, path, &report);
    store_report_free(&report);
    return status;
}

const struct command report_command = {
    .name = "report",
    .operands = "STORE -o FILE.html",
    .fewest = 1,
    .most = 1,
    .options = TAKES(OUTPUT),
    .summary = "Draw the store as one HTML page",
    .details = "The page has each run's metric curves, policy and checkpoints, and storage over\n"
               "time. It needs no network and runs no script.",
    .example = "ckpts -o report.html",
    .run = run_report,
};
