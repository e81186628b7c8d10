/* Credentials that come over HTTP: from STS, a container's agent, or instance metadata. */
#include "backends/s3/providers.h"

#include "backends/s3/xml.h"
#include "base/system.h"
#include "base/text.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum {
    REPLY_LIMIT = 64 * 1024,
    CONTAINER_STALL_MS = 2000
};

static bool copy_word(char *out, size_t room, const char *word)
{
    if (strlen(word) >= room || text_has_control(word) || strchr(word, ' '))
        return false;
    memcpy(out, word, strlen(word) + 1);
    return true;
}

int aws_keys_set(struct aws_keys *out, const char *id, const char *secret, const char *token,
                 const char *expiration)
{
    if (!id || !*id || !secret || !*secret)
        return fail(CKPT_EACCESS, "the %s is missing",
                    id && *id ? "secret access key" : "access key ID");
    if (strlen(secret) >= sizeof out->secret || !copy_word(out->id, sizeof out->id, id) ||
        !copy_word(out->token, sizeof out->token, token ? token : ""))
        return fail(CKPT_EACCESS, "a key or the token is too long, or holds white space");
    memcpy(out->secret, secret, strlen(secret) + 1);
    out->expires_ms = aws_parse_time(expiration);
    if (expiration && !out->expires_ms)
        return fail(CKPT_EACCESS, "the expiration is not an ISO 8601 time");
    return CKPT_OK;
}

static const char *json_text(const json_t *object, const char *name)
{
    return json_string_value(json_object_get(object, name));
}

/* Jansson's own message is not passed on, as it quotes the text near the fault. */
int aws_keys_from_json(struct aws_keys *out, const struct buffer *json, bool is_process)
{
    json_t *root = json_loadb(buffer_text(json), json->size, 0, NULL);
    int rc = CKPT_OK;
    if (!json_is_object(root))
        rc = fail(CKPT_EACCESS, "its output is not a JSON object");
    else if (is_process && json_integer_value(json_object_get(root, "Version")) != 1)
        rc = fail(CKPT_EACCESS, "its output lacks \"Version\": 1");
    else
        rc = aws_keys_set(out, json_text(root, "AccessKeyId"), json_text(root, "SecretAccessKey"),
                          json_text(root, is_process ? "SessionToken" : "Token"),
                          json_text(root, "Expiration"));
    json_decref(root);
    return rc;
}

/* A token file that is missing must not pass for a missing object, or a missing provider. */
static int read_token(char **token, struct aws_search *search, const char *path)
{
    int rc = aws_read_file(token, &search->settings.arena, path);
    if (rc == CKPT_OK)
        *token += strspn(*token, " \t\r\n");
    return rc == CKPT_ENOTFOUND ? CKPT_EACCESS : rc;
}

static int read_role_reply(struct aws_keys *out, struct arena *arena,
                           const struct http_response *response, const struct aws_keys *sent,
                           const char *identity)
{
    const struct xml_node *root;
    TRY(xml_parse(&root, arena, &response->body));
    for (const struct xml_node *result = root ? root->first : NULL; result; result = result->next) {
        const struct xml_node *keys = xml_child(result, "Credentials");
        if (keys && response->status == 200)
            return aws_keys_set(out, xml_text(keys, "AccessKeyId"),
                                xml_text(keys, "SecretAccessKey"), xml_text(keys, "SessionToken"),
                                xml_text(keys, "Expiration"));
    }
    const struct xml_node *error = xml_child(root, "Error");
    const char *code = aws_without_secrets(xml_text(error, "Code"), sent);
    const char *words = aws_without_secrets(xml_text(error, "Message"), sent);
    bool passing = http_status_is_temporary(response->status) || aws_is_throttling(code) ||
                   strcmp(code, "IDPCommunicationError") == 0;
    return fail(passing ? CKPT_ETEMPORARY : CKPT_EACCESS, "STS answered %d %s %s", response->status,
                code, identity && strstr(words, identity) ? "" : words);
}

static int ask_for_role(struct aws_keys *out, struct aws_search *search,
                        const struct aws_role *role, struct buffer *form,
                        struct http_response *response)
{
    static const struct aws_keys nobody;
    struct arena *arena = &search->settings.arena;
    char *identity = NULL;
    struct aws_region region;
    struct aws_endpoint endpoint;
    if (role->token_file)
        TRY(read_token(&identity, search, role->token_file));
    TRY(aws_region_choose(&region, &search->settings));
    TRY(aws_endpoint_choose(&endpoint, arena, &search->settings, "sts", &region));
    const char *session = arena_format(arena, "chunkpoint-%" PRId64, clock_wall_ms() / 1000);
    if (!session)
        return CKPT_ENOMEM;
    const struct aws_pair fields[] = {
        {"Action", identity ? "AssumeRoleWithWebIdentity" : "AssumeRole"},
        {"Version", "2011-06-15"},
        {"RoleArn", role->arn},
        {"RoleSessionName", role->session_name ? role->session_name : session},
        {"ExternalId", role->external_id},
        {"DurationSeconds", role->duration_seconds},
        {"WebIdentityToken", identity},
    };
    aws_encode_query(form, fields, COUNT_OF(fields));
    TRY(buffer_status(form));

    const struct aws_keys *keys = role->source ? role->source : &nobody;
    const struct aws_pair headers[AWS_MOST_PAIRS] = {
        {"content-type", "application/x-www-form-urlencoded"}};
    struct aws_request request = {
        .service = "sts", .endpoint = &endpoint, .region = &region, .headers = headers};
    struct http_request http = {.method = "POST",
                                .parts = &(ckpt_bytes){form->data, form->size},
                                .part_count = 1,
                                .body_limit = REPLY_LIMIT};
    TRY(aws_sign(&http, arena, &request, keys));
    TRY(http_send(search->pool, &http, response, search->call));
    return read_role_reply(out, arena, response, keys, identity);
}

int aws_keys_from_role(struct aws_keys *out, struct aws_search *search, const struct aws_role *role)
{
    struct buffer form = {0};
    struct http_response response = {0};
    int rc = ask_for_role(out, search, role, &form, &response);
    buffer_free(&form);
    http_response_free(&response);
    return rc == CKPT_OK ? rc : fail_within(rc, "cannot assume the role %s", role->arn);
}

/* The agents are on this host or its link, so a proxy must not see what they say. */
static int ask_agent(struct http_response *response, struct aws_search *search, const char *method,
                     const char *url, const char *header, int64_t stall_ms)
{
    if (!url)
        return CKPT_ENOMEM;
    struct http_request request = {.method = method,
                                   .url = url,
                                   .headers = &header,
                                   .header_count = header != NULL,
                                   .body_limit = REPLY_LIMIT,
                                   .stall_ms = stall_ms,
                                   .no_proxy = true};
    TRY(http_send(search->pool, &request, response, search->call));
    if (response->status == 200)
        return CKPT_OK;
    return fail(http_status_is_temporary(response->status) ? CKPT_ETEMPORARY : CKPT_EACCESS,
                "the service answered %d", response->status);
}

static bool is_agent_host(const char *name)
{
    static const char *const known[] = {"localhost", "[::1]", "169.254.170.2", "169.254.170.23",
                                        "[fd00:ec2::23]"};
    for (size_t i = 0; i < COUNT_OF(known); i++)
        if (strcmp(name, known[i]) == 0)
            return true;
    uint8_t address[4];
    return inet_pton(AF_INET, name, address) == 1 && address[0] == 127;
}

static int check_container_url(struct arena *arena, const char *url)
{
    struct aws_endpoint agent;
    const char *origin = arena_format(arena, "%.*s", (int)strcspn(url, "?"), url);
    if (!origin)
        return CKPT_ENOMEM;
    TRY(aws_endpoint_parse(&agent, arena, origin, "the agent's URI"));
    if (strcmp(agent.scheme, "https") == 0 || is_agent_host(agent.name))
        return CKPT_OK;
    return fail(CKPT_EINVAL, "%s is neither loopback nor an ECS or EKS agent, so it needs https",
                agent.name);
}

static int ask_container(struct aws_keys *out, struct aws_search *search, const char *url,
                         struct http_response *response)
{
    struct arena *arena = &search->settings.arena;
    const char *file = aws_env(&search->settings, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE");
    const char *token = aws_env(&search->settings, "AWS_CONTAINER_AUTHORIZATION_TOKEN");
    char *stored = NULL, *header = NULL;
    TRY(check_container_url(arena, url));
    if (file)
        TRY(read_token(&stored, search, file));
    token = stored ? stored : token;
    if (token && !(header = arena_format(arena, "Authorization: %s", token)))
        return CKPT_ENOMEM;
    TRY(ask_agent(response, search, "GET", url, header, CONTAINER_STALL_MS));
    return aws_keys_from_json(out, &response->body, false);
}

int aws_keys_from_container(struct aws_keys *out, struct aws_search *search)
{
    const char *relative = aws_env(&search->settings, "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    const char *url = aws_env(&search->settings, "AWS_CONTAINER_CREDENTIALS_FULL_URI");
    if (!relative && !url)
        return fail(CKPT_ENOTFOUND, "AWS_CONTAINER_CREDENTIALS_FULL_URI is not set");
    if (relative &&
        !(url = arena_format(&search->settings.arena, "http://169.254.170.2%s", relative)))
        return CKPT_ENOMEM;
    struct http_response response = {0};
    int rc = ask_container(out, search, url, &response);
    http_response_free(&response);
    return rc == CKPT_OK ? rc : fail_within(rc, "cannot get the container's credentials");
}

static int choose_metadata_root(const char **root, struct aws_settings *settings)
{
    const char *url =
        aws_setting(settings, "AWS_EC2_METADATA_SERVICE_ENDPOINT", "ec2_metadata_service_endpoint");
    const char *mode = aws_setting(settings, "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
                                   "ec2_metadata_service_endpoint_mode");
    if (!url)
        url = mode && strcasecmp(mode, "ipv6") == 0 ? "http://[fd00:ec2::254]"
                                                    : "http://169.254.169.254";
    struct aws_endpoint agent;
    TRY(aws_endpoint_parse(&agent, &settings->arena, url, "AWS_EC2_METADATA_SERVICE_ENDPOINT"));
    *root =
        arena_format(&settings->arena, "%s://%s%s/latest", agent.scheme, agent.host, agent.path);
    return *root ? CKPT_OK : CKPT_ENOMEM;
}

static int64_t metadata_patience_ms(const struct aws_settings *settings)
{
    const char *text =
        aws_setting(settings, "AWS_METADATA_SERVICE_TIMEOUT", "metadata_service_timeout");
    long seconds = text ? strtol(text, NULL, 10) : 0;
    return seconds > 0 && seconds <= 3600 ? seconds * 1000 : 1000;
}

/* `session` is the header with version 2's token, or NULL for version 1. */
static int ask_for_instance_role(struct aws_keys *out, struct aws_search *search, const char *root,
                                 const char *session, struct http_response *response)
{
    struct arena *arena = &search->settings.arena;
    int64_t stall_ms = metadata_patience_ms(&search->settings);
    const char *roles = arena_format(arena, "%s/meta-data/iam/security-credentials/", root);
    int rc = ask_agent(response, search, "GET", roles, session, stall_ms);
    TRY(response->status == 404 ? CKPT_ENOTFOUND : rc);
    const char *name = buffer_text(&response->body);
    const char *url = arena_format(arena, "%s%.*s", roles, (int)strcspn(name, "\r\n"), name);
    TRY(ask_agent(response, search, "GET", url, session, stall_ms));
    return aws_keys_from_json(out, &response->body, false);
}

/* Silence or a refusal is how any machine outside EC2 answers. */
static bool gives_nothing(int status, const struct http_response *response)
{
    return status == CKPT_EACCESS || status == CKPT_EINVAL || status == CKPT_ELIMIT ||
           (status == CKPT_ETEMPORARY && response->status == 0);
}

static int ask_instance(struct aws_keys *out, struct aws_search *search,
                        struct http_response *response)
{
    struct arena *arena = &search->settings.arena;
    const char *root;
    TRY(choose_metadata_root(&root, &search->settings));
    int rc = ask_agent(response, search, "PUT", arena_format(arena, "%s/api/token", root),
                       "X-aws-ec2-metadata-token-ttl-seconds: 300",
                       metadata_patience_ms(&search->settings));
    if (!gives_nothing(rc, response)) {
        TRY(rc);
        const char *session =
            arena_format(arena, "X-aws-ec2-metadata-token: %s", buffer_text(&response->body));
        return session ? ask_for_instance_role(out, search, root, session, response) : CKPT_ENOMEM;
    }
    /* The token's reply travels one hop by default, and so never reaches a container. */
    if (!response->connected ||
        aws_is_true(aws_setting(&search->settings, "AWS_EC2_METADATA_V1_DISABLED",
                                "ec2_metadata_v1_disabled")))
        return CKPT_ENOTFOUND;
    rc = ask_for_instance_role(out, search, root, NULL, response);
    return gives_nothing(rc, response) ? CKPT_ENOTFOUND : rc;
}

int aws_keys_from_instance(struct aws_keys *out, struct aws_search *search)
{
    if (aws_is_true(aws_env(&search->settings, "AWS_EC2_METADATA_DISABLED")))
        return fail(CKPT_ENOTFOUND, "AWS_EC2_METADATA_DISABLED is set");
    struct http_response response = {0};
    int rc = ask_instance(out, search, &response);
    http_response_free(&response);
    return rc == CKPT_OK ? rc : fail_within(rc, "cannot get the instance's credentials");
}
