/* The flags, and a command line split into flags and operands. A flag has one meaning in every
 * command, so it may come anywhere, even before the command's name. */
#ifndef TOOLS_CLI_OPTIONS_H
#define TOOLS_CLI_OPTIONS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* In the order that help lists them. */
enum option_id {
    OPT_METRIC,
    OPT_TAG,
    OPT_META,
    OPT_RAW,
    OPT_ALLOW_PICKLE,
    OPT_FORMAT,
    OPT_ONLY,
    OPT_STRIP,
    OPT_DTYPE,
    OPT_MAX_SHARD_SIZE,
    OPT_WITH_BASE,
    OPT_AVERAGE,
    OPT_MERGE_ADAPTER,
    OPT_OVERWRITE,
    OPT_ATTACHMENT,
    OPT_NAME,
    OPT_DELTAS,
    OPT_NO_COMPRESS,
    OPT_AS,
    OPT_TO,
    OPT_PRUNE,
    OPT_MIN_FREE,
    OPT_ALL,
    OPT_STATS,
    OPT_VALUES,
    OPT_DELETE,
    OPT_RUN,
    OPT_TAGGED,
    OPT_EVERYWHERE,
    OPT_LOCAL_ONLY,
    OPT_KEEP_LAST,
    OPT_KEEP_BEST,
    OPT_KEEP_EVERY,
    OPT_KEEP_YOUNGER,
    OPT_HOLD,
    OPT_HOLD_FROM,
    OPT_CLEAR,
    OPT_DRY_RUN,
    OPT_SILENT_FOR,
    OPT_FROM,
    OPT_CATALOG,
    OPT_CSV,
    OPT_OUTPUT,
    OPT_RANK_BY,
    OPT_JSON,
    OPT_THREADS,
    OPT_TIMEOUT,
    OPT_FORCE,
    OPT_HELP,
    OPT_VERSION,
    OPTION_COUNT
};

typedef uint64_t option_set;

#define TAKES(name) ((option_set)1 << OPT_##name)
#define COMMON_OPTIONS (TAKES(JSON) | TAKES(THREADS) | TAKES(TIMEOUT) | TAKES(HELP))

enum {
    OPTION_REPEATS = 1 << 0,
    OPTION_POSITIVE = 1 << 1 /* the library would read 0 as "the default" */
};

struct option {
    const char *name;
    const char *value; /* what help calls it; NULL for a switch */
    const char *help;
    int (*parse)(int64_t *number, const char *what, const char *text);
    unsigned traits;
    const char *letter;
    const char *choices; /* for completion, with a '|' between each two */
};

extern const struct option option_table[OPTION_COUNT];

/* OPTION_COUNT if `word`, up to any '=', names none. */
enum option_id option_named(const char *word);

struct flag {
    enum option_id id;
    char *text;     /* NULL for a switch */
    int64_t number; /* a count, bytes or milliseconds */
};

struct command_line {
    char **words; /* the command's name, then its operands, then NULL */
    size_t word_count;
    struct flag *flags;
    size_t flag_count;
};

/* The result points into argv. Free it also after a failure. */
int command_line_read(struct command_line *line, int argc, char **argv);
void command_line_free(struct command_line *line);

/* Refuses any flag outside `allowed`. */
int flags_check(const struct command_line *line, const char *command_name, option_set allowed);

/* A flag that was not given is false, NULL or 0. */
bool flag_given(const struct command_line *line, enum option_id id);
const char *flag_text(const struct command_line *line, enum option_id id);
int64_t flag_number(const struct command_line *line, enum option_id id);

/* Every value of a repeatable flag, in an array that the caller frees. */
char **flag_values(const struct command_line *line, enum option_id id, size_t *count);

#endif
