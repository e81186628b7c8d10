/* Lending out libcurl handles, each with its own connections, to one thread at a time. */
#ifndef BACKENDS_HTTP_POOL_H
#define BACKENDS_HTTP_POOL_H

#include "backends/http/http.h"

#include <curl/curl.h>
#include <signal.h>

struct http_handle {
    CURL *easy;   /* lent with the pool's settings and no others */
    CURLM *multi; /* keeps the connections */
    struct http_handle *next;
};

int http_handle_take(struct http_handle **out, struct http_pool *pool);
void http_handle_return(struct http_pool *pool, struct http_handle *handle);

/* TLS writes to a closed socket raise SIGPIPE, and the host's handlers are not ours to change. So
 * the signal is blocked in this thread for a while, and one that we caused is discarded. */
struct pipe_guard {
    sigset_t before;
    bool was_pending;
};

void pipe_guard_enter(struct pipe_guard *guard);
void pipe_guard_leave(const struct pipe_guard *guard);

/* Whether a file of certificates was given, or found on the system. */
bool http_pool_has_certificates(const struct http_pool *pool);

#endif
