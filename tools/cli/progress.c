/* Polls an operation, redraws one line of standard error, and passes signals on as a cancel. */
#include "tools/cli/progress.h"

#include "tools/cli/failure.h"

#include <chunkpoint/bindings.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

static atomic_int interrupted;

static void note_interrupt(int signal_number)
{
    interrupted = signal_number;
}

int interrupting_signal(void)
{
    return interrupted;
}

double seconds_taken(const ckpt_progress *progress)
{
    return (double)progress->elapsed_us / 1e6;
}

void catch_interrupts(void)
{
    static const int signals[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction action = {.sa_handler = note_interrupt, .sa_flags = SA_RESETHAND | SA_RESTART};
    for (size_t i = 0; i < sizeof signals / sizeof *signals; i++) {
        /* Under nohup, a signal that was ignored stays so. */
        struct sigaction before;
        if (sigaction(signals[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
            sigaction(signals[i], &action, NULL);
    }
}

/* Covers the `drawn` columns of the line before, and returns those of this one. */
static int draw(const char *line, int drawn)
{
    /* A line that wrapped could not be drawn over. */
    struct winsize window = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    int room = window.ws_col ? window.ws_col - 1 : 79;
    int written = fprintf(stderr, "\r%-*.*s\r", drawn, room, line);
    fflush(stderr);
    return written - 2;
}

void progress_draw(int *drawn, const ckpt_progress *progress, const char *doing)
{
    if (!isatty(STDERR_FILENO))
        return;
    char line[256] = "Stopping and cleaning up; interrupt again to quit now";
    if (!interrupted)
        ckpt_progress_show(line, sizeof line, progress, doing);
    *drawn = draw(line, *drawn);
}

void progress_erase(int *drawn)
{
    if (*drawn)
        draw("", *drawn);
    *drawn = 0;
}

int follow_operation(ckpt_progress *progress, ckpt_op *op, const char *doing)
{
    *progress = (ckpt_progress)CKPT_PROGRESS_INIT;
    int drawn = 0;
    int result = CKPT_EPENDING;
    while (result == CKPT_EPENDING) {
        if (interrupted)
            ckpt_op_cancel(op);
        if (ckpt_op_progress(progress, op) == CKPT_OK)
            progress_draw(&drawn, progress, doing);
        result = ckpt_op_wait(op, PROGRESS_POLL_MS);
    }
    progress_erase(&drawn);
    ckpt_op_progress(progress, op);
    return ckpt_op_wait(op, 0);
}

int check_outcome(int result)
{
    return result == CKPT_ECANCELED && interrupted ? failed("interrupted") : check(result);
}

int await_operation(ckpt_progress *progress, ckpt_op *op, const char *doing)
{
    return check_outcome(follow_operation(progress, op, doing));
}
