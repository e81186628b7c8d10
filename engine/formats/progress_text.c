/* Sizes and an operation's progress, as people read them. */
#include <chunkpoint/bindings.h>
#include <inttypes.h>
#include <stdio.h>

enum {
    BAR_WIDTH = 20,
    SETTLING_US = 1000 * 1000 /* before which the speed says little */
};

ckpt_size_text ckpt_size_show(uint64_t bytes)
{
    ckpt_size_text out;
    const char *prefix = "kMGTPE";
    double value = (double)bytes / 1000;
    for (; value >= 999.5; prefix++)
        value /= 1000;
    if (bytes < 1000)
        snprintf(out.text, sizeof out.text, "%" PRIu64 " B", bytes);
    else
        snprintf(out.text, sizeof out.text, "%.*f %cB", (value < 99.95) + (value < 9.995), value,
                 *prefix);
    return out;
}

static void show_time_left(char *text, size_t size, const ckpt_progress *progress)
{
    *text = '\0';
    if (progress->elapsed_us < SETTLING_US || progress->done_bytes == 0 ||
        progress->done_bytes >= progress->total_bytes)
        return;
    double seconds = (double)(progress->total_bytes - progress->done_bytes) /
                     (double)progress->done_bytes * (double)progress->elapsed_us / 1e6;
    if (seconds < 90)
        snprintf(text, size, "  %.0f s left", seconds < 1 ? 1 : seconds);
    else if (seconds < 90 * 60)
        snprintf(text, size, "  %.0f min left", seconds / 60);
    else
        snprintf(text, size, "  %.1f h left", seconds / 3600);
}

void ckpt_progress_show(char *line, size_t size, const ckpt_progress *progress, const char *doing)
{
    if (progress->total_bytes == 0) {
        snprintf(line, size, "%s...", doing);
        return;
    }
    double done = (double)progress->done_bytes;
    double share =
        progress->done_bytes < progress->total_bytes ? done / (double)progress->total_bytes : 1;
    double per_second = done * 1e6 / (double)(progress->elapsed_us + 1);
    char left[48];
    show_time_left(left, sizeof left, progress);
    snprintf(line, size, "%s [%-*.*s] %3d%% of %s  %s/s%s", doing, BAR_WIDTH,
             (int)(share * BAR_WIDTH), "####################", (int)(share * 100),
             ckpt_size_show(progress->total_bytes).text, ckpt_size_show((uint64_t)per_second).text,
             left);
}
