/* A server that says what an input says. It takes the place of libcurl's transfers at link time, so
 * the programs here cannot connect to anything. */
#ifndef TESTS_FUZZ_HARNESS_SERVER_H
#define TESTS_FUZZ_HARNESS_SERVER_H

#include "base/system.h"
#include "tests/fuzz/harness/fuzz.h"

/* Sees each request's URL, and its Authorization header or "". */
typedef void (*server_watcher)(const char *url, const char *authorization);

/* Each field answers one request: header lines, an empty line, and a body. The flag that is
 * returned cancels the caller once it would sleep, or has had all the answers. */
const cancel_flag *server_script(ckpt_bytes replies, server_watcher watch);

#endif
