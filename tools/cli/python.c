/* Starts the interpreter, and reads its replies: one JSON object to a line, on a pipe. */
#include "tools/cli/python.h"

#include "tools/cli/progress.h"
#include "tools/cli/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
    REPLY_FD = 3,
    CANNOT_START = 127
};

#define HOW_TO_INSTALL                                                                            \
    "\"pip install\" torch and Chunkpoint's wheel or source folder, or set CHUNKPOINT_PYTHON to " \
    "an interpreter that has both"

/* The current folder leaves the module path first: it may be a downloaded model with a torch.py. */
static const char bootstrap[] = "import sys\n"
                                "sys.path[:] = filter(None, [sys.argv[1], *sys.path])\n"
                                "try:\n"
                                "    from chunkpoint._command import main\n"
                                "except ImportError as cause:\n"
                                "    import json\n"
                                "    with open(3, 'w') as replies:\n"
                                "        print(json.dumps({'missing': str(cause)}), file=replies)\n"
                                "else:\n"
                                "    main(*sys.argv[2:])\n";

static void add_word(struct python_job *job, char *word)
{
    job->arguments = present(reallocarray(job->arguments, job->count + 1, sizeof(char *)));
    job->arguments[job->count++] = word;
}

void python_text(struct python_job *job, const char *name, const char *text)
{
    if (text)
        add_word(job, formatted("%s=%s", name, text));
}

void python_number(struct python_job *job, const char *name, int64_t number)
{
    add_word(job, formatted("%s=%" PRId64, name, number));
}

void python_flag_values(struct python_job *job, const char *name,
                        const struct invocation *invocation, enum option_id id)
{
    size_t count = 0;
    char **values = flag_values(invocation->line, id, &count);
    for (size_t i = 0; i < count; i++)
        python_text(job, name, values[i]);
    free(values);
}

/* The path of `name` in this program's own folder, or NULL if it is not there. */
static char *beside_command(const char *name)
{
    char self[PATH_MAX];
    ssize_t size = readlink("/proc/self/exe", self, sizeof self);
    const char *slash = size > 0 ? memrchr(self, '/', (size_t)size) : NULL;
    if (!slash)
        return NULL;
    char *path = formatted("%.*s/%s", (int)(slash - self), self, name);
    if (access(path, X_OK) == 0)
        return path;
    free(path);
    return NULL;
}

static char *find_interpreter(void)
{
    const char *chosen = getenv("CHUNKPOINT_PYTHON");
    if (chosen && chosen[0])
        return formatted("%s", chosen);
    char *beside = beside_command("python3");
    return beside ? beside : formatted("python3");
}

static _Noreturn void become_python(const char **argv, int replies, pid_t parent)
{
    /* Signals wait until Python has handlers that clean up. A second Ctrl-C ends the parent at
     * once, which must not leave the child working. */
    sigset_t held;
    sigemptyset(&held);
    sigaddset(&held, SIGINT);
    sigaddset(&held, SIGTERM);
    sigaddset(&held, SIGHUP);
    sigprocmask(SIG_BLOCK, &held, NULL);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    /* What a library prints must not end up in our JSON. */
    if (getppid() == parent && dup2(STDERR_FILENO, STDOUT_FILENO) >= 0 &&
        dup2(replies, REPLY_FD) >= 0 && fcntl(REPLY_FD, F_SETFD, 0) == 0)
        execvp(argv[0], (char *const *)argv);
    _exit(CANNOT_START);
}

struct child {
    const struct python_job *job;
    char *interpreter;
    pid_t pid;
    int replies;
    char *unread; /* the start of a line */
    size_t unread_size;
    ckpt_progress progress;
    int drawn;
    json_t *outcome; /* the last reply */
};

static int start_child(struct child *child)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return failed("cannot start Python: %s", strerror(errno));
    const struct python_job *job = child->job;
    char *checkout = beside_command("python-package"); /* a build folder links to the sources */
    const char *start[] = {child->interpreter,       "-c",           bootstrap,
                           checkout ? checkout : "", ckpt_version(), job->name};
    size_t fixed = sizeof start / sizeof *start;
    const char **argv = allocate(fixed + job->count + 1, sizeof *argv);
    memcpy(argv, start, sizeof start);
    memcpy(argv + fixed, job->arguments, job->count * sizeof *argv);

    pid_t parent = getpid();
    child->pid = fork();
    if (child->pid == 0)
        become_python(argv, ends[1], parent);
    int status = child->pid < 0 ? failed("cannot start Python: %s", strerror(errno)) : DONE;
    child->replies = ends[0];
    close(ends[1]);
    free(argv);
    free(checkout);
    return status;
}

static const char *text_member(const json_t *object, const char *name)
{
    return json_string_value(json_object_get(object, name));
}

static void take_reply(struct child *child, const char *line, size_t size)
{
    json_t *reply = json_loadb(line, size, 0, NULL);
    json_int_t done = 0, total = 0;
    if (json_unpack(reply, "{s:I,s:I}", "done", &done, "total", &total) == 0) {
        child->progress.done_bytes = (uint64_t)done;
        child->progress.total_bytes = (uint64_t)total;
    } else if (text_member(reply, "warning")) {
        progress_erase(&child->drawn);
        say(stderr, "chunkpoint: warning: %s", text_member(reply, "warning"));
    } else if (!child->outcome) {
        child->outcome = json_incref(reply);
    }
    json_decref(reply);
}

/* False once the pipe has closed. */
static bool read_replies(struct child *child)
{
    child->unread = present(realloc(child->unread, child->unread_size + PIPE_BUF));
    ssize_t got = read(child->replies, child->unread + child->unread_size, PIPE_BUF);
    if (got <= 0)
        return got < 0 && errno == EINTR;
    child->unread_size += (size_t)got;
    for (char *end; (end = memchr(child->unread, '\n', child->unread_size));) {
        size_t size = (size_t)(end + 1 - child->unread);
        take_reply(child, child->unread, size);
        child->unread_size -= size;
        memmove(child->unread, end + 1, child->unread_size);
    }
    return true;
}

static uint64_t now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

/* Returns the child's wait status. */
static int follow_child(struct child *child)
{
    uint64_t started_us = now_us();
    bool forwarded = false;
    for (bool open = true; open;) {
        if (interrupting_signal() && !forwarded)
            forwarded = kill(child->pid, interrupting_signal()) == 0;
        child->progress.elapsed_us = now_us() - started_us;
        progress_draw(&child->drawn, &child->progress, child->job->doing);
        struct pollfd watched = {.fd = child->replies, .events = POLLIN};
        if (poll(&watched, 1, PROGRESS_POLL_MS) > 0)
            open = read_replies(child);
    }
    progress_erase(&child->drawn);
    int ended = 0;
    while (waitpid(child->pid, &ended, 0) < 0 && errno == EINTR)
        continue;
    return ended;
}

static int check_child_outcome(json_t **result, const struct child *child, int ended)
{
    const json_t *outcome = child->outcome;
    const char *purpose = child->job->purpose;
    *result = json_incref(json_object_get(outcome, "result"));
    if (*result)
        return DONE;
    if (interrupting_signal() || json_object_get(outcome, "interrupted"))
        return failed("interrupted");
    if (text_member(outcome, "error"))
        return failed("%s", text_member(outcome, "error"));
    if (text_member(outcome, "missing"))
        return failed(
            "%s needs Chunkpoint's Python package and PyTorch, but %s says \"%s\": " HOW_TO_INSTALL,
            purpose, child->interpreter, text_member(outcome, "missing"));
    if (WIFSIGNALED(ended))
        return failed("%s failed: Python ended with \"%s\"", purpose, strsignal(WTERMSIG(ended)));
    if (WEXITSTATUS(ended) == CANNOT_START)
        return failed("%s needs Chunkpoint's Python package and PyTorch, but %s cannot be "
                      "started: " HOW_TO_INSTALL,
                      purpose, child->interpreter);
    return failed("%s failed: %s exited with status %d and no answer", purpose, child->interpreter,
                  WEXITSTATUS(ended));
}

static bool is_unavailable(const struct child *child, int ended)
{
    if (interrupting_signal())
        return false;
    if (child->outcome)
        return text_member(child->outcome, "missing") != NULL;
    return !WIFSIGNALED(ended) && child->progress.total_bytes == 0;
}

int python_run(json_t **result, const struct invocation *invocation, struct python_job *job)
{
    *result = NULL;
    ckpt_store_options options;
    int status = store_options(&options, invocation, 0);
    python_number(job, "store.flags", options.flags);
    python_number(job, "store.threads", options.threads);
    python_number(job, "store.min_free_bytes", (int64_t)options.min_free_bytes);
    python_number(job, "store.timeout_ms", options.timeout_ms);

    struct child child = {.job = job, .interpreter = find_interpreter(), .replies = -1};
    catch_interrupts();
    if (status == DONE)
        status = start_child(&child);
    int ended = status == DONE ? follow_child(&child) : 0;
    if (status == DONE)
        status = check_child_outcome(result, &child, ended);

    job->is_unavailable = is_unavailable(&child, ended);
    job->elapsed_us = child.progress.elapsed_us;
    if (child.replies >= 0)
        close(child.replies);
    json_decref(child.outcome);
    free(child.unread);
    free(child.interpreter);
    while (job->count)
        free(job->arguments[--job->count]);
    free(job->arguments);
    job->arguments = NULL;
    return status;
}
