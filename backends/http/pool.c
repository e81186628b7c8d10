/* The pool of idle handles. libcurl forbids sharing a connection cache between running threads, so
 * each handle has its own, and the most recently used, whose connection is warmest, goes first. */
#include "backends/http/pool.h"

#include "base/system.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

struct http_pool {
    pid_t owner;
    char *ca_bundle;           /* the caller's, or NULL */
    const char *system_bundle; /* or NULL */
    pthread_mutex_t lock;
    struct http_handle *idle;
};

static sigset_t only_sigpipe(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGPIPE);
    return set;
}

void pipe_guard_enter(struct pipe_guard *guard)
{
    sigset_t set = only_sigpipe(), pending;
    pthread_sigmask(SIG_BLOCK, &set, &guard->before);
    guard->was_pending = sigpending(&pending) == 0 && sigismember(&pending, SIGPIPE);
}

void pipe_guard_leave(const struct pipe_guard *guard)
{
    sigset_t set = only_sigpipe();
    if (!guard->was_pending)
        sigtimedwait(&set, NULL, &(struct timespec){0});
    pthread_sigmask(SIG_SETMASK, &guard->before, NULL);
}

static CURLcode started;

static void start_libcurl(void)
{
    started = curl_global_init(CURL_GLOBAL_DEFAULT);
}

/* libcurl knows only the path of the system that it was built on, or that of a conda environment,
 * which lacks the authorities that a site has added. */
static const char *find_system_bundle(void)
{
    static const char *const paths[] = {
        "/etc/ssl/certs/ca-certificates.crt",                /* Debian, Ubuntu, Arch */
        "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", /* Red Hat, Fedora, Amazon Linux */
        "/etc/ssl/ca-bundle.pem",                            /* SUSE */
        "/etc/ssl/cert.pem"};
    for (size_t i = 0; i < COUNT_OF(paths); i++)
        if (access(paths[i], R_OK) == 0)
            return paths[i];
    return NULL;
}

int http_pool_open(struct http_pool **out, const char *ca_bundle)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    *out = NULL;
    pthread_once(&once, start_libcurl);
    if (started != CURLE_OK)
        return fail(CKPT_EIO, "cannot start libcurl: %s", curl_easy_strerror(started));
    if (ca_bundle && access(ca_bundle, R_OK) != 0) {
        fail_errno(errno, "cannot read the CA bundle %s", ca_bundle);
        return CKPT_EINVAL;
    }
    struct http_pool *pool = mem_alloc(1, sizeof *pool);
    if (!pool || (ca_bundle && !(pool->ca_bundle = mem_strdup(ca_bundle)))) {
        mem_free(pool);
        return CKPT_ENOMEM;
    }
    pool->system_bundle = find_system_bundle();
    pool->owner = getpid();
    pthread_mutex_init(&pool->lock, NULL);
    *out = pool;
    return CKPT_OK;
}

bool http_pool_has_certificates(const struct http_pool *pool)
{
    return pool->ca_bundle || pool->system_bundle;
}

static void handle_free(struct http_handle *handle)
{
    curl_easy_cleanup(handle->easy);
    curl_multi_cleanup(handle->multi);
    mem_free(handle);
}

void http_pool_close(struct http_pool *pool)
{
    /* Closing a TLS connection writes to it, which from a child would end the parent's session. */
    if (!pool || pool->owner != getpid())
        return;
    struct pipe_guard guard;
    pipe_guard_enter(&guard);
    for (struct http_handle *handle = pool->idle, *next; handle; handle = next) {
        next = handle->next;
        handle_free(handle);
    }
    pipe_guard_leave(&guard);
    pthread_mutex_destroy(&pool->lock);
    mem_free(pool->ca_bundle);
    mem_free(pool);
}

static curl_socket_t open_socket(void *arg, curlsocktype purpose, struct curl_sockaddr *address)
{
    (void)arg, (void)purpose;
    return socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol);
}

static bool configure(CURL *easy, const struct http_pool *pool)
{
    curl_easy_reset(easy);
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, (long)(256 * KIB));
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, (long)(256 * KIB));
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "chunkpoint");
    if (pool->ca_bundle)
        curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    const char *bundle = pool->ca_bundle ? pool->ca_bundle : pool->system_bundle;
    return !bundle || curl_easy_setopt(easy, CURLOPT_CAINFO, bundle) == CURLE_OK;
}

int http_handle_take(struct http_handle **out, struct http_pool *pool)
{
    TRY(fork_check(pool->owner));
    pthread_mutex_lock(&pool->lock);
    struct http_handle *handle = pool->idle;
    if (handle)
        pool->idle = handle->next;
    pthread_mutex_unlock(&pool->lock);

    if (!handle) {
        handle = mem_alloc(1, sizeof *handle);
        if (!handle)
            return CKPT_ENOMEM;
        handle->easy = curl_easy_init();
        handle->multi = curl_multi_init();
    }
    if (!handle->easy || !handle->multi || !configure(handle->easy, pool)) {
        handle_free(handle);
        return fail(CKPT_ENOMEM, "libcurl is out of memory");
    }
    *out = handle;
    return CKPT_OK;
}

void http_handle_return(struct http_pool *pool, struct http_handle *handle)
{
    pthread_mutex_lock(&pool->lock);
    handle->next = pool->idle;
    pool->idle = handle;
    pthread_mutex_unlock(&pool->lock);
}
