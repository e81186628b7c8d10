/* Shell completion. The scripts only pass words on and quote the answers, so they need no renewal
 * when the commands change, and no name from a store is ever evaluated. */
#include "tools/cli/completion.h"

#include "tools/cli/help.h"
#include "tools/cli/rows.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    PATIENCE_MS = 2000 /* for a store, while somebody waits at the prompt */
};

/* xargs takes the quotes off as the shell would, and runs nothing. Readline replaces only $2, which
 * may start after an @ or a colon. Inside an open quote, it leaves out what could end that or run.
 */
static const char BASH[] =
    "_chunkpoint() {\n"
    "    local words found typed rest quote\n"
    "    for quote in '' \\' \\\"; do\n"
    "        mapfile -d '' words < <(xargs printf '%s\\0' <<<\"${COMP_LINE:0:COMP_POINT}.$quote\" "
    "2>/dev/null)\n"
    "        wait $! && break\n"
    "    done\n"
    "    ((${#words[@]} > 1)) && [[ ${words[-1]} == *. ]] || return 0\n"
    "    typed=${words[-1]%.}\n"
    "    words[-1]=$typed\n"
    "    COMPREPLY=()\n"
    "    while IFS= read -r found; do\n"
    "        rest=${found:${#typed}}\n"
    "        [[ -z $quote || $rest != *[\\'\\\"\\\\\\$\\`!]* ]] || continue\n"
    "        [[ -z $rest || $quote ]] || printf -v rest %q \"$rest\"\n"
    "        COMPREPLY+=(\"$2$rest\")\n"
    "    done < <(\"${words[0]}\" " COMPLETION_FLAG " \"${words[@]:1}\" 2>/dev/null)\n"
    "}\n"
    "complete -o default -F _chunkpoint chunkpoint\n";

static const char ZSH[] =
    "_chunkpoint() {\n"
    "    local -a found\n"
    "    found=(${(f)\"$(${(Q)words[1]} " COMPLETION_FLAG
    " \"${(@Q)words[2,CURRENT-1]}\" \"${(Q)PREFIX}\" 2>/dev/null)\"})\n"
    "    if (($#found)); then compadd -a found; else compset -P '--*='; _files; fi\n"
    "}\n"
    "compdef _chunkpoint chunkpoint\n";

static const char FISH[] =
    "function __chunkpoint_complete\n"
    "    set -l words (commandline -opc)\n"
    "    set -l typed (commandline -ct | string unescape)\n"
    "    $words[1] " COMPLETION_FLAG " $words[2..] \"$typed\" 2>/dev/null | string match -r '.+'\n"
    "end\n"
    "complete -c chunkpoint -f -n '__chunkpoint_complete >/dev/null' -a "
    "'(__chunkpoint_complete)'\n";

static int run_completion(struct invocation *invocation)
{
    static const char *const scripts[][2] = {{"bash", BASH}, {"zsh", ZSH}, {"fish", FISH}};
    for (size_t i = 0; i < sizeof scripts / sizeof *scripts; i++)
        if (strcmp(invocation->operands[0], scripts[i][0]) == 0) {
            fputs(scripts[i][1], stdout);
            return DONE;
        }
    return misused("'%s' is not one of %s", invocation->operands[0], completion_command.operands);
}

const struct command completion_command = {
    .name = "completion",
    .operands = "bash|zsh|fish",
    .fewest = 1,
    .most = 1,
    .summary = "Print a script with which a shell completes commands, flags, runs and refs",
    .details = "Put 'source <(chunkpoint completion bash)' in ~/.bashrc, or the same for zsh in\n"
               "~/.zshrc after compinit, or 'chunkpoint completion fish | source' in config.fish.",
    .example = "bash",
    .run = run_completion,
};

/* ---- Answering ---- */

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* Frees the candidate. */
static void offer(const char *typed, char *candidate)
{
    if (starts_with(candidate, typed))
        puts(candidate);
    free(candidate);
}

/* `choices` has a '|' between each two. They follow the first `kept` bytes of what is typed. */
static void offer_choices(const char *typed, int kept, const char *choices)
{
    for (size_t size; choices && *choices; choices += size + (choices[size] == '|')) {
        size = strcspn(choices, "|");
        offer(typed, formatted("%.*s%.*s", kept, typed, (int)size, choices));
    }
}

static void offer_refs(const char *typed, ckpt_store *store, const char *run)
{
    ckpt_list *list = NULL;
    if (ckpt_store_list(&list, store, run, 0) == CKPT_OK && ckpt_list_count(list) > 0) {
        offer(typed, formatted("%s@latest", run));
        offer(typed, formatted("%s@best", run));
    }
    for (size_t i = 0; i < ckpt_list_count(list); i++) {
        const ckpt_info *info = ckpt_list_get(list, i);
        offer(typed, formatted("%s@%" PRId64, run, info->step));
        for (size_t tag = 0; tag < info->tag_count; tag++)
            offer(typed, formatted("%s@%s", run, info->tags[tag]));
    }
    ckpt_list_free(list);
}

/* Refs are offered once the run is settled, unless a run is all that the operand needs. */
static void offer_runs(const char *typed, ckpt_store *store, const char *operand)
{
    ckpt_table *runs = NULL;
    const char *only = NULL;
    size_t count = 0;
    ckpt_store_runs(&runs, store, NULL);
    for (size_t row = 0; row < ckpt_table_rows(runs); row++)
        if (starts_with(row_text(runs, row, "run"), typed) && count++ == 0)
            only = row_text(runs, row, "run");
    if (count == 1 && strstr(operand, "RUN@REF"))
        offer_refs(typed, store, only);
    else
        for (size_t row = 0; row < ckpt_table_rows(runs); row++)
            offer(typed, formatted("%s", row_text(runs, row, "run")));
    ckpt_table_free(runs);
}

/* The shells pass a word on before they expand a ~ or a variable at its start. */
static char *expanded(const char *word)
{
    bool is_home = starts_with(word, "~/");
    const char *name = word + strspn(word, "${");
    size_t size = word[0] == '$' ? strcspn(name, "}/") : 0;
    char *variable = is_home ? formatted("HOME") : formatted("%.*s", (int)size, name);
    const char *value = getenv(variable), *rest = is_home ? word + 1 : name + size;
    free(variable);
    return value ? formatted("%s%s", value, rest + (*rest == '}')) : formatted("%s", word);
}

static void offer_from_store(const char *typed, const char *address, const char *operand)
{
    ckpt_store_options settings = CKPT_STORE_OPTIONS_INIT;
    settings.flags = CKPT_STORE_READ_ONLY | CKPT_STORE_MUST_EXIST;
    settings.timeout_ms = PATIENCE_MS;
    ckpt_store *store = NULL;
    char *path = expanded(address);
    int rc = ckpt_store_open(&store, path, &settings);
    free(path);
    if (rc != CKPT_OK)
        return;
    char *run = formatted("%.*s", (int)strcspn(typed, "@"), typed);
    if (!strchr(typed, '@'))
        offer_runs(typed, store, operand);
    else if (strstr(operand, "@REF"))
        offer_refs(typed, store, run);
    free(run);
    ckpt_store_close(store);
}

/* What help calls an operand, for the caller to free. The last stands for any that follow. */
static char *operand_name(const struct command *command, size_t index)
{
    const char *name = command->operands;
    for (const char *space; index > 0 && (space = strchr(name, ' ')); index--)
        name = space + 1;
    return formatted("%.*s", (int)strcspn(name, " "), name);
}

/* `given` has the operands before this one. */
static void offer_operand(const char *typed, const struct command *command, char **given,
                          size_t count)
{
    char *name = operand_name(command, count), *second = operand_name(command, 1);
    size_t store_at = strcmp(second, "STORE") == 0;
    if (count < command->most && strchr(name, '|'))
        offer_choices(typed, 0, name);
    else if (count < command->most && count > store_at && strstr(name, "RUN"))
        offer_from_store(typed, given[store_at], name);
    free(name);
    free(second);
}

static void offer_flags(const char *typed, const struct command *command)
{
    if (strchr(typed, '=') && option_named(typed) < OPTION_COUNT)
        offer_choices(typed, (int)strcspn(typed, "=") + 1,
                      option_table[option_named(typed)].choices);
    option_set set = COMMON_OPTIONS | (command ? command->options : TAKES(VERSION));
    for (enum option_id id = 0; id < OPTION_COUNT; id++)
        if (set >> id & 1)
            offer(typed, formatted("%s", option_table[id].name));
}

void completion_print(char **words, size_t count)
{
    const char *typed = words[count - 1];
    const struct option *awaiting = NULL; /* its value */
    size_t kept = 0;
    bool flags_ended = false;
    for (size_t i = 0; i + 1 < count; i++) {
        bool is_flag = !awaiting && !flags_ended && words[i][0] == '-';
        enum option_id id = is_flag ? option_named(words[i]) : OPTION_COUNT;
        flags_ended |= is_flag && strcmp(words[i], "--") == 0;
        if (!is_flag && !awaiting)
            words[kept++] = words[i];
        bool needs_value = id < OPTION_COUNT && option_table[id].value && !strchr(words[i], '=');
        awaiting = needs_value ? &option_table[id] : NULL;
    }
    const struct command *command = kept > 0 ? command_named(words[0]) : NULL;
    if (awaiting == &option_table[OPT_RUN] && kept > 1)
        offer_from_store(typed, words[1], awaiting->value);
    else if (awaiting)
        offer_choices(typed, 0, awaiting->choices);
    else if (!flags_ended && typed[0] == '-')
        offer_flags(typed, command);
    else if (command)
        offer_operand(typed, command, words + 1, kept - 1);
    else if (kept == 0 || (kept == 1 && strcmp(words[0], "help") == 0))
        for (const struct command *const *each = commands; *each; each++)
            offer(typed, formatted("%s", (*each)->name));
}
