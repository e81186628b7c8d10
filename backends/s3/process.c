/* Running a profile's credential_process. What it prints may be secret, so no message quotes it. */
#include "backends/s3/providers.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    OUTPUT_LIMIT = 64 * 1024,
    POLL_MS = 20
};

/* Copies one word without its quotes and backslashes. Gives the rest, or NULL if a quote is open.
 */
static const char *take_word(char **out, const char *in)
{
    char quote = 0;
    for (; *in && (quote || !strchr(" \t", *in)); in++) {
        if (quote ? *in == quote : *in == '"' || *in == '\'')
            quote = quote ? 0 : *in;
        else if (*in == '\\' && in[1] && (!quote || (quote == '"' && strchr("\"\\", in[1]))))
            *(*out)++ = *++in;
        else
            *(*out)++ = *in;
    }
    *(*out)++ = 0;
    return quote ? NULL : in + strspn(in, " \t");
}

static int split_words(char ***words, struct arena *arena, const char *command)
{
    char *text = arena_alloc(arena, strlen(command) + 1, 1);
    char **word = *words = arena_alloc(arena, strlen(command) + 1, sizeof *word);
    if (!text || !word)
        return CKPT_ENOMEM;
    do {
        *word++ = text;
        command = take_word(&text, command);
    } while (command && *command);
    return command ? CKPT_OK : fail(CKPT_EINVAL, "a quote is never closed");
}

/* Our threads block every signal, and the child must not inherit that. */
static int spawn(pid_t *child, char *const *words, int output)
{
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    int error = posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
    if (!error)
        error = posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    if (!error)
        error = posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    if (!error)
        error = posix_spawnp(child, words[0], &files, &attributes, words, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    if (!error)
        return CKPT_OK;
    fail_errno(error, "cannot run %s", words[0]);
    return CKPT_EACCESS;
}

static int drain(struct buffer *out, int input)
{
    char piece[4096];
    for (ssize_t got; (got = read(input, piece, sizeof piece)) > 0;) {
        buffer_put(out, piece, (size_t)got);
        TRY(buffer_status(out));
        if (out->size > OUTPUT_LIMIT)
            return fail(CKPT_ELIMIT, "it printed more than %d bytes", OUTPUT_LIMIT);
    }
    return CKPT_OK;
}

/* Waits for the exit, not for the pipe's end, which an agent that it started may hold open. If the
 * host reaps children itself the status is lost, and the output alone decides. */
static int collect(struct buffer *out, int input, pid_t child, const ckpt_call *call)
{
    int status = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
        int rc = drain(out, input);
        rc = rc == CKPT_OK ? ckpt_call_check(call) : rc;
        if (rc != CKPT_OK) {
            kill(child, SIGKILL);
            waitpid(child, NULL, 0);
            return rc;
        }
        usleep(POLL_MS * 1000);
    }
    if (status == 0)
        return drain(out, input);
    return fail(CKPT_EACCESS, "it ended with %s %d; run it yourself to see why",
                WIFEXITED(status) ? "status" : "signal",
                WIFEXITED(status) ? WEXITSTATUS(status) : WTERMSIG(status));
}

static int run(struct buffer *out, struct aws_search *search, const char *command)
{
    char **words;
    int ends[2];
    pid_t child;
    TRY(split_words(&words, &search->settings.arena, command));
    if (pipe2(ends, O_CLOEXEC) != 0)
        return fail_errno(errno, "cannot make a pipe");
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    int rc = spawn(&child, words, ends[1]);
    close(ends[1]);
    if (rc == CKPT_OK)
        rc = collect(out, ends[0], child, search->call);
    close(ends[0]);
    return rc;
}

int aws_keys_from_process(struct aws_keys *out, struct aws_search *search, const char *command)
{
    struct buffer output = {0};
    int rc = run(&output, search, command);
    if (rc == CKPT_OK)
        rc = aws_keys_from_json(out, &output, true);
    buffer_free(&output);
    return rc == CKPT_OK ? rc : fail_within(rc, "the AWS profile's credential_process failed");
}
