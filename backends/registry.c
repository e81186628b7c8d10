/* The built-in backends and those that the application registers, found by an address's scheme.
 *
 * Schemes match in any case, as in URLs. A child process inherits the registrations. */
#include "backends/registry.h"

#include "backends/hub/hub.h"
#include "backends/posix/posix.h"
#include "backends/s3/s3.h"
#include "base/buffer.h"
#include "base/text.h"

#include <pthread.h>
#include <string.h>
#include <strings.h>

#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

enum {
    SCHEME_LONGEST = 31
};

static const struct {
    const char *scheme;
    const ckpt_backend_ops *ops;
} built_in[] = {
    {"file", &posix_ops},
    {"s3", &s3_ops},
    {"hf", &hub_ops},
};

struct registration {
    char scheme[SCHEME_LONGEST + 1];
    struct backend backend;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static VEC(struct registration) registered;

static void take_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void release_lock(void)
{
    pthread_mutex_unlock(&lock);
}

/* A fork waits for the lock, so that the child never inherits it held. */
static void guard_fork(void)
{
    pthread_atfork(take_lock, release_lock, release_lock);
}

static void enter(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_fork);
    take_lock();
}

/* How much of the start of `text` could be a scheme. */
static size_t scheme_size(const char *text)
{
    return strspn(text, LETTERS) ? strspn(text, LETTERS "0123456789+-.") : 0;
}

static bool scheme_is(const char *known, const char *scheme, size_t size)
{
    return strlen(known) == size && strncasecmp(known, scheme, size) == 0;
}

static struct registration *find_registered(const char *scheme, size_t size)
{
    VEC_EACH (registration, &registered)
        if (scheme_is(registration->scheme, scheme, size))
            return registration;
    return NULL;
}

static bool find(struct backend *out, const char *scheme, size_t size)
{
    for (size_t i = 0; i < COUNT_OF(built_in); i++) {
        if (scheme_is(built_in[i].scheme, scheme, size)) {
            *out = (struct backend){.ops = *built_in[i].ops};
            return true;
        }
    }
    const struct registration *registration = find_registered(scheme, size);
    if (registration)
        *out = registration->backend;
    return registration != NULL;
}

static void explain_unknown(const char *scheme, size_t size)
{
    struct buffer known = {0};
    for (size_t i = 0; i < COUNT_OF(built_in); i++)
        buffer_printf(&known, ", %s://", built_in[i].scheme);
    VEC_EACH (registration, &registered)
        buffer_printf(&known, ", %s://", registration->scheme);
    ckpt_error_set(CKPT_EUNSUPPORTED, "no backend serves %.*s:// addresses (known: a path%s)",
                   (int)size, scheme, buffer_text(&known));
    buffer_free(&known);
}

static bool look_up(struct backend *out, const char *scheme, size_t size)
{
    enter();
    bool found = find(out, scheme, size);
    if (!found)
        explain_unknown(scheme, size);
    release_lock();
    return found;
}

int registry_resolve(struct backend *out, const char *address)
{
    if (!address || !*address)
        return fail(CKPT_EINVAL, "the store's address is empty");
    size_t size = scheme_size(address);
    if (size > 0 && text_starts_with(address + size, "://"))
        return look_up(out, address, size) ? CKPT_OK : CKPT_EUNSUPPORTED;
    /* Path libraries turn s3://bucket into s3:/bucket. Saving that locally would lose the run. */
    if (size > 0 && text_starts_with(address + size, ":/"))
        return fail(CKPT_EINVAL,
                    "%s looks like a URL that lost a slash: write %.*s://, or ./ before a folder",
                    address, (int)size, address);
    *out = (struct backend){.ops = posix_ops};
    return CKPT_OK;
}

static int check_scheme(const char *scheme)
{
    if (scheme && *scheme && !scheme[scheme_size(scheme)] && strlen(scheme) <= SCHEME_LONGEST)
        return CKPT_OK;
    return fail(CKPT_EINVAL,
                "'%s' is not a scheme: use a letter, then up to %d letters, digits, +, - or .",
                scheme ? scheme : "", SCHEME_LONGEST - 1);
}

int ckpt_backend_register(const char *scheme, const ckpt_backend_ops *ops, void *arg)
{
    TRY(check_scheme(scheme));
    struct registration registration = {.backend.arg = arg};
    ckpt_backend_ops *ours = &registration.backend.ops;
    TRY(options_copy(ours, sizeof *ours, ops, "ckpt_backend_ops"));
    if (!ours->open || !ours->close || !ours->get || !ours->stat || !ours->list)
        return fail(CKPT_EINVAL, "the %s:// backend needs open, close, get, stat and list", scheme);
    memcpy(registration.scheme, scheme, strlen(scheme) + 1);

    enter();
    struct backend backend;
    int rc = find(&backend, scheme, strlen(scheme))
                 ? fail(CKPT_EEXISTS, "%s:// has a backend already", scheme)
                 : VEC_PUSH(&registered, registration);
    release_lock();
    return rc;
}

int ckpt_backend_unregister(const char *scheme)
{
    TRY(check_scheme(scheme));
    enter();
    struct registration *registration = find_registered(scheme, strlen(scheme));
    int rc = registration ? CKPT_OK : fail(CKPT_ENOTFOUND, "%s:// was not registered", scheme);
    if (registration)
        *registration = registered.items[--registered.count];
    if (registered.count == 0)
        VEC_FREE(&registered);
    release_lock();
    return rc;
}

int ckpt_backend_find(ckpt_backend_ops *ops, void **arg, const char *scheme)
{
    TRY(check_scheme(scheme));
    if (!ops)
        return fail(CKPT_EINVAL, "ckpt_backend_find needs a ckpt_backend_ops to fill");
    struct backend backend;
    if (!look_up(&backend, scheme, strlen(scheme)))
        return CKPT_ENOTFOUND;
    if (arg)
        *arg = backend.arg;
    return options_fill(ops, &backend.ops, sizeof backend.ops, "ckpt_backend_ops");
}
