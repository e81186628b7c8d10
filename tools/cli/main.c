/* The chunkpoint command: picks a command from the table, runs it, and reports how it ended. */
#include "tools/cli/completion.h"
#include "tools/cli/help.h"
#include "tools/cli/suggest.h"
#include "tools/cli/text.h"

#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

static void print_version(bool as_json)
{
    if (!as_json) {
        printf("chunkpoint %s\n", ckpt_version());
        return;
    }
    struct emitter emitter = {0};
    emit_open(&emitter, NULL, '{');
    emit_text(&emitter, "version", ckpt_version());
    emit_close(&emitter, '}');
}

static int run_command(struct invocation *invocation, const struct command *command)
{
    const struct command_line *line = invocation->line;
    invocation->operands = line->words + 1;
    invocation->operand_count = line->word_count - 1;
    NEED(flags_check(line, command->name, command->options | COMMON_OPTIONS));
    if (invocation->operand_count < command->fewest)
        return misused("%s needs %s", command->name, command->operands);
    if (invocation->operand_count > command->most)
        return misused("unexpected '%s': %s takes %s", invocation->operands[command->most],
                       command->name, command->most ? command->operands : "no operand");
    /* An unset shell variable must not come to mean the current folder, or every run. */
    for (size_t i = 0; i < invocation->operand_count; i++)
        if (!invocation->operands[i][0])
            return misused("operand %zu is empty: %s takes %s", i + 1, command->name,
                           command->operands);
    return command->run(invocation);
}

static int refuse_command(const char *word)
{
    struct suggestion suggestion = {.word = word, .size = strlen(word)};
    for (const struct command *const *command = commands; *command; command++)
        suggestion_offer(&suggestion, (*command)->name);
    return suggestion_refuse(&suggestion, "command");
}

static int dispatch(struct invocation *invocation)
{
    const struct command_line *line = invocation->line;
    invocation->json = flag_given(line, OPT_JSON);
    bool help_word = line->words[0] && strcmp(line->words[0], "help") == 0;
    bool help = help_word || flag_given(line, OPT_HELP);
    const char *name = line->words[help_word];
    const struct command *command = command_named(name);
    if (name && !command)
        return refuse_command(name);
    if (flag_given(line, OPT_VERSION))
        print_version(invocation->json);
    else if (help)
        help_print(command);
    else
        return command ? run_command(invocation, command) : misused("no command given");
    return DONE;
}

static void prepare_process(void)
{
    /* Were one of these closed, a file of the store would take its number, and then our output. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0)
            _exit(FAILED);
    /* Failed writes should be errors that we clean up after. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    /* Names are UTF-8 whatever the user's locale, and numbers keep their decimal point. */
    setlocale(LC_CTYPE, "C.UTF-8");
    /* Whole lines, so that those of commands run side by side do not mix. */
    setvbuf(stderr, NULL, _IOLBF, 0);
}

static int flush_output(void)
{
    if (fflush(stdout) == 0 && !ferror(stdout))
        return DONE;
    /* A reader such as `head` has left on purpose, and needs no message. */
    return errno == EPIPE ? FAILED : failed("cannot write to standard output: %s", strerror(errno));
}

static void print_failure(int status, const struct command *command)
{
    if (status == MISUSED)
        say(stderr, "chunkpoint: %s (see 'chunkpoint %s%s--help')", failure_message(),
            command ? command->name : "", command ? " " : "");
    else if (status == FAILED && failure_message()[0])
        say(stderr, "chunkpoint: %s", failure_message());
}

int main(int argc, char **argv)
{
    prepare_process();
    if (argc > 2 && strcmp(argv[1], COMPLETION_FLAG) == 0) {
        completion_print(argv + 2, (size_t)argc - 2);
        return flush_output();
    }
    struct command_line line;
    struct invocation invocation = {.line = &line};
    int status = command_line_read(&line, argc, argv);
    if (status == DONE)
        status = dispatch(&invocation);
    if (flush_output() != DONE && status == DONE)
        status = FAILED;
    invocation_end(&invocation);
    print_failure(status, command_named(line.words[0]));
    command_line_free(&line);
    return status;
}
