/* The table of flags and the reader of the command line. getopt_long is not used because it takes
 * abbreviations, which scripts would come to rely on and a new flag would break. */
#include "tools/cli/options.h"

#include "tools/cli/failure.h"
#include "tools/cli/parse.h"
#include "tools/cli/suggest.h"

#include <stdlib.h>
#include <string.h>

#define OPTION(id, ...) [OPT_##id] = {.name = __VA_ARGS__}

const struct option option_table[OPTION_COUNT] = {
    OPTION(METRIC, "--metric", "K=V", "record a metric", .traits = OPTION_REPEATS),
    OPTION(TAG, "--tag", "NAME", "tag the checkpoint", .traits = OPTION_REPEATS),
    OPTION(META, "--meta", "JSON", "store this JSON as its metadata"),
    OPTION(RAW, "--raw", NULL, "keep every file byte for byte, unparsed"),
    OPTION(ALLOW_PICKLE, "--allow-pickle", NULL, "let a PyTorch file that you trust run its code"),
    OPTION(FORMAT, "--format", "NAME", "transformers, peft, safetensors, pt or dcp",
           .choices = "transformers|peft|safetensors|pt|dcp"),
    OPTION(ONLY, "--only", "PREFIX", "only tensors whose names start so", .traits = OPTION_REPEATS),
    OPTION(STRIP, "--strip", "PREFIX", "take this off the names that have it"),
    OPTION(DTYPE, "--dtype", "TYPE", "cast floating-point tensors to f16, bf16, f32 or f64",
           .choices = "f16|bf16|f32|f64"),
    OPTION(MAX_SHARD_SIZE, "--max-shard-size", "SIZE", "split a folder's tensors into shards",
           parse_size, OPTION_POSITIVE),
    OPTION(WITH_BASE, "--with-base", NULL, "add the frozen tensors that were left to its base"),
    OPTION(AVERAGE, "--average", "RUN@REF", "export the mean of this checkpoint and the others",
           .traits = OPTION_REPEATS),
    OPTION(MERGE_ADAPTER, "--merge-adapter", NULL, "add a LoRA adapter into its base's weights"),
    OPTION(OVERWRITE, "--overwrite", NULL, "replace what is there already"),
    OPTION(ATTACHMENT, "--attachment", "NAME", "act on this attachment of the checkpoint"),
    OPTION(NAME, "--name", "NAME", "what to call it (default: the last part of PATH)"),
    OPTION(DELTAS, "--deltas", NULL,
           "store what has changed little as deltas from the step before"),
    OPTION(NO_COMPRESS, "--no-compress", NULL, "store new chunks as they are"),
    OPTION(AS, "--as", "RUN", "give the run this name in DST"),
    OPTION(PRUNE, "--prune", NULL, "afterwards, apply the policy that DST has"),
    OPTION(MIN_FREE, "--min-free", "SIZE", "refuse to leave less free space than this", parse_size),
    OPTION(ALL, "--all", NULL, "also list what is left out by default"),
    OPTION(STATS, "--stats", NULL, "read each tensor for its norm, range, NaN and infinities"),
    OPTION(VALUES, "--values", NULL, "read the changed tensors, and say how far they differ"),
    OPTION(RUN, "--run", "RUN", "remove this whole run, or all that a pattern matches"),
    OPTION(DELETE, "--delete", NULL, "take the tag off"),
    OPTION(TO, "--to", "STORE", "send to this store, in place of each run's mirror"),
    OPTION(TAGGED, "--tagged", NULL, "remove it although it is tagged"),
    OPTION(EVERYWHERE, "--everywhere", NULL, "remove it from the run's mirror too"),
    OPTION(LOCAL_ONLY, "--local-only", NULL,
           "leave the mirror's copy, which a job may resume from"),
    OPTION(KEEP_LAST, "--keep-last", "N", "keep the last N", parse_count),
    OPTION(KEEP_BEST, "--keep-best", "RULE", "keep the best K: METRIC:min|max:K[:FROM_STEP]",
           .traits = OPTION_REPEATS),
    OPTION(KEEP_EVERY, "--keep-every", "STEPS", "keep steps that are multiples of this",
           parse_count),
    OPTION(KEEP_YOUNGER, "--keep-younger", "TIME", "keep those saved within this time",
           parse_duration),
    OPTION(HOLD, "--hold", "METRIC", "keep each until this metric arrives",
           .traits = OPTION_REPEATS),
    OPTION(HOLD_FROM, "--hold-from", "STEP", "hold none before this step", parse_count),
    OPTION(CLEAR, "--clear", NULL, "drop all rules, which keeps everything"),
    OPTION(DRY_RUN, "--dry-run", NULL, "change nothing, and show what would happen"),
    OPTION(SILENT_FOR, "--silent-for", "TIME", "give up on saves that have been silent this long",
           parse_duration, OPTION_POSITIVE),
    OPTION(FROM, "--from", "STORE", "also take good chunks from this store"),
    OPTION(CATALOG, "--catalog", NULL, "bring the SQLite file up to date and print its path"),
    OPTION(CSV, "--csv", NULL, "print CSV"),
    OPTION(OUTPUT, "--output", "FILE", "the page to write", .letter = "-o"),
    OPTION(RANK_BY, "--rank-by", "METRIC", "rank the runs by this: METRIC[:min|:max]"),
    OPTION(JSON, "--json", NULL, "print JSON"),
    OPTION(THREADS, "--threads", "N", "for hashing and coding (default: the cores, up to 8)",
           parse_count, OPTION_POSITIVE),
    OPTION(TIMEOUT, "--timeout", "TIME", "the limit for one storage call (default: 10m)",
           parse_duration, OPTION_POSITIVE),
    OPTION(FORCE, "--force", NULL, "resolve latest, best and tags although the log is damaged"),
    OPTION(HELP, "--help", NULL, "print help", .letter = "-h"),
    OPTION(VERSION, "--version", NULL, "print the version"),
};

static const struct flag *flag_find(const struct command_line *line, enum option_id id)
{
    for (size_t i = 0; i < line->flag_count; i++)
        if (line->flags[i].id == id)
            return &line->flags[i];
    return NULL;
}

static bool spelled(const char *name, const char *word, size_t size)
{
    return name && strlen(name) == size && memcmp(name, word, size) == 0;
}

enum option_id option_named(const char *word)
{
    size_t size = strcspn(word, "=");
    enum option_id id = 0;
    while (id < OPTION_COUNT && !spelled(option_table[id].name, word, size) &&
           !spelled(option_table[id].letter, word, size))
        id++;
    return id;
}

static int take_value(struct flag *flag, char *text)
{
    const struct option *spec = &option_table[flag->id];
    flag->text = text;
    if (!spec->parse)
        return DONE;
    NEED(spec->parse(&flag->number, spec->name, text));
    if (flag->number == 0 && spec->traits & OPTION_POSITIVE)
        return misused("%s: '%s' must be more than 0", spec->name, text);
    return DONE;
}

static int refuse_flag(const char *word)
{
    struct suggestion suggestion = {.word = word, .size = strcspn(word, "=")};
    for (enum option_id id = 0; id < OPTION_COUNT; id++)
        suggestion_offer(&suggestion, option_table[id].name);
    return suggestion_refuse(&suggestion, "flag");
}

/* Reads the flag at argv[*at], and moves past its value if that is the next word. */
static int read_flag(struct command_line *line, char **argv, int *at)
{
    char *word = argv[*at];
    enum option_id id = option_named(word);
    if (id == OPTION_COUNT)
        return refuse_flag(word);
    const struct option *spec = &option_table[id];
    if (spec->value && !(spec->traits & OPTION_REPEATS) && flag_find(line, id))
        return misused("%s is given twice", spec->name);

    struct flag *flag = &line->flags[line->flag_count++];
    flag->id = id;
    char *equals = strchr(word, '=');
    if (!spec->value)
        return equals ? misused("%s takes no value", spec->name) : DONE;
    if (equals)
        return take_value(flag, equals + 1);
    /* "--tag --json" is a forgotten value, not a tag named "--json". */
    char *next = argv[*at + 1];
    if (!next || option_named(next) != OPTION_COUNT)
        return misused("%s needs a value: %s %s", spec->name, spec->name, spec->value);
    ++*at;
    return take_value(flag, next);
}

/* A SQL comment starts like a flag, but has a space after its dashes. */
static bool is_flag(const char *word)
{
    return word[0] == '-' && word[1] && strncmp(word, "-- ", 3) != 0;
}

int command_line_read(struct command_line *line, int argc, char **argv)
{
    *line = (struct command_line){
        .words = allocate((size_t)argc + 1, sizeof *line->words),
        .flags = allocate((size_t)argc, sizeof *line->flags),
    };
    bool flags_ended = false;
    for (int at = 1; at < argc; at++) {
        if (flags_ended || !is_flag(argv[at]))
            line->words[line->word_count++] = argv[at];
        else if (strcmp(argv[at], "--") == 0)
            flags_ended = true;
        else
            NEED(read_flag(line, argv, &at));
    }
    return DONE;
}

void command_line_free(struct command_line *line)
{
    free(line->words);
    free(line->flags);
}

int flags_check(const struct command_line *line, const char *command_name, option_set allowed)
{
    for (size_t i = 0; i < line->flag_count; i++)
        if (!(allowed >> line->flags[i].id & 1))
            return misused("%s does not take %s", command_name,
                           option_table[line->flags[i].id].name);
    return DONE;
}

bool flag_given(const struct command_line *line, enum option_id id)
{
    return flag_find(line, id) != NULL;
}

const char *flag_text(const struct command_line *line, enum option_id id)
{
    const struct flag *flag = flag_find(line, id);
    return flag ? flag->text : NULL;
}

int64_t flag_number(const struct command_line *line, enum option_id id)
{
    const struct flag *flag = flag_find(line, id);
    return flag ? flag->number : 0;
}

char **flag_values(const struct command_line *line, enum option_id id, size_t *count)
{
    char **values = allocate(line->flag_count, sizeof *values);
    *count = 0;
    for (size_t i = 0; i < line->flag_count; i++)
        if (line->flags[i].id == id)
            values[(*count)++] = line->flags[i].text;
    return values;
}
