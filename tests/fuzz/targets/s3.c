/* A byte that chooses an operation on S3 or STS, then the server's replies to its requests. */
#include "backends/s3/s3.h"
#include "backends/call.h"
#include "backends/s3/internal.h"
#include "backends/s3/providers.h"
#include "base/text.h"
#include "tests/fuzz/harness/server.h"

#define OK "HTTP/1.1 200 OK\r\nETag: \"e\"\r\nDate: Tue, 14 Nov 2023 22:13:20 GMT\r\n\r\n"
#define PAGE(kind, entries, end) \
    OK "<" kind "><EncodingType>url</EncodingType>" entries end "</" kind ">"
#define LAST "<IsTruncated>false</IsTruncated>"
#define VERSIONED OK "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"
#define LONG_AGO "2020-01-02T03:04:05.000Z"
#define ERROR(status, code, more) \
    "HTTP/1.1 " status "\r\n\r\n<Error><Code>" code "</Code><Message>m.</Message>" more "</Error>"

static void seed(struct buffer_list *seeds)
{
    static const char *const scripts[][6] = {
        {"0" PAGE(
             "ListBucketResult", "<Contents><Key>p/a%2Fb</Key><Size>1</Size></Contents>",
             "<IsTruncated>true</IsTruncated><NextContinuationToken>t</NextContinuationToken>"),
         PAGE("ListBucketResult", "<Contents><Key>p/ab+c/</Key><Size>22</Size></Contents>", LAST)},
        {"1" ERROR("400", "AuthorizationHeaderMalformed", "<Region>eu-west-1</Region>"),
         "HTTP/1.1 206 Partial\r\nContent-Range: bytes 2-9/12\r\n\r\n23456789"},
        {"1HTTP/1.1 200 OK\r\nETag: e\r\nContent-Length: 12\r\nRetry-After: 0\r\n\r\n0123456789ab"},
        {"2" OK "<DeleteResult><Error><Key>p/a</Key><Code>NoSuchKey</Code></Error></DeleteResult>"},
        {"3" OK "<InitiateMultipartUploadResult><UploadId>u</UploadId>"
         "</InitiateMultipartUploadResult>",
         OK, OK " \n<CompleteMultipartUploadResult/>"},
        {"4" PAGE("ListBucketResult",
                  "<Contents><Key>p/" S3_PROBE "1</Key><LastModified>" LONG_AGO
                  "</LastModified></Contents>",
                  LAST),
         OK "<!DOCTYPE a><a/>",
         PAGE("ListMultipartUploadsResult",
              "<Upload><Key>p/a</Key><UploadId>u</UploadId><Initiated>" LONG_AGO
              "</Initiated></Upload>",
              "<NextKeyMarker>p/a</NextKeyMarker>" LAST),
         ERROR("404", "NoSuchUpload", "")},
        {"5" OK, ERROR("412", "PreconditionFailed", ""), OK, OK},
        {"6" OK "<R><Result><Credentials><AccessKeyId>i</AccessKeyId><SecretAccessKey>s"
         "</SecretAccessKey><SessionToken>t</SessionToken><Expiration>" LONG_AGO
         "</Expiration></Credentials></Result></R>"},
        {"7" VERSIONED,
         PAGE("ListVersionsResult",
              "<Version><Key>p/a</Key><IsLatest>false</IsLatest><Size>3</Size></Version>",
              "<IsTruncated>true</IsTruncated><NextKeyMarker>p/a</NextKeyMarker>"
              "<NextVersionIdMarker>v</NextVersionIdMarker>"),
         PAGE("ListVersionsResult", "<DeleteMarker><Key>p/a</Key></DeleteMarker>", LAST)},
        {"8" VERSIONED,
         OK "<LifecycleConfiguration><Rule><Status>Enabled</Status><Filter><And><Prefix>p</Prefix>"
            "</And></Filter><NoncurrentVersionExpiration/></Rule></LifecycleConfiguration>"},
        {"1" ERROR("301", "PermanentRedirect", ""),
         "HTTP/1.1 400 Bad\r\nx-amz-bucket-region: eusc-de-east-1\r\n\r\n",
         "HTTP/1.1 206 Partial\r\nContent-Range: bytes 2-9/12\r\n\r\n23456789"},
    };
    for (size_t i = 0; i < COUNT_OF(scripts); i++) {
        struct buffer *added = seeds_add(seeds);
        for (const char *const *reply = scripts[i]; *reply; reply++)
            buffer_printf(added, "%s%s", added->size ? FIELD_BREAK : "", *reply);
    }
}

/* No reply sends a signed request elsewhere. */
static void watch(const char *url, const char *authorization)
{
    require(text_starts_with(url, "http://127.0.0.1") && strchr("/?", url[16]));
    require(!text_has_control(url) && !strchr(url, ' ') && *authorization);
}

static int take_key(void *arg, const char *key, uint64_t size)
{
    (void)size;
    struct buffer *last = arg;
    require(*key == 'a' && strcmp(key, buffer_text(last)) > 0);
    last->size = 0;
    buffer_printf(last, "%s", key);
    return CKPT_OK;
}

static int list(struct s3_store *store, const ckpt_call *call)
{
    struct buffer last = {0};
    int rc = s3_ops.list(store, "a", "", take_key, &last, call);
    buffer_free(&last);
    return rc;
}

static int get(struct s3_store *store, const ckpt_call *call)
{
    char bytes[8];
    size_t got;
    TRY(s3_ops.get(store, "a", 2, bytes, sizeof bytes, &got, call));
    require(got <= sizeof bytes);
    return CKPT_OK;
}

static int remove_two(struct s3_store *store, const ckpt_call *call)
{
    return s3_ops.remove(store, (const char *[]){"a", "b"}, 2, call);
}

static int upload(struct s3_store *store, const ckpt_call *call)
{
    void *handle;
    TRY(s3_ops.upload_begin(store, &handle, "a", call));
    int rc = s3_ops.upload_part(store, handle, 0, &(ckpt_bytes){"x", 1}, 1, call);
    if (rc == CKPT_OK)
        rc = s3_ops.upload_finish(store, handle, 1, 0, call);
    s3_ops.upload_end(store, handle, call);
    return rc;
}

static int clear_debris(struct s3_store *store, const ckpt_call *call)
{
    return s3_ops.clear_debris(store, "", 1000, call);
}

static int put_if_absent(struct s3_store *store, const ckpt_call *call)
{
    return s3_ops.put(store, "a", &(ckpt_bytes){"x", 1}, 1, CKPT_PUT_IF_ABSENT, call);
}

static int assume_role(struct s3_store *store, const ckpt_call *call)
{
    struct aws_search search = {.pool = store->pool, .call = call};
    struct aws_keys source, keys;
    require_ok(aws_settings_load(&search.settings, &store->settings));
    require_ok(aws_credentials_get(&source, &store->credentials, call));
    int rc =
        aws_keys_from_role(&keys, &search, &(struct aws_role){.arn = "role", .source = &source});
    aws_settings_free(&search.settings);
    return rc;
}

static int count_versions(struct s3_store *store, const ckpt_call *call)
{
    return s3_ops.old_version_bytes(store, (const char *[]){"a"}, 1, &(uint64_t){0}, call);
}

static int advise(struct s3_store *store, const ckpt_call *call)
{
    char text[ERROR_MESSAGE_SIZE] = "";
    s3_advise_on_versions(store, text, sizeof text, call);
    require(!text_has_control(text));
    return CKPT_OK;
}

static bool run(ckpt_bytes input)
{
    static int (*const operations[])(struct s3_store *, const ckpt_call *) = {
        list,          get,         remove_two,     upload, clear_debris,
        put_if_absent, assume_role, count_versions, advise};
    size_t chosen = (uint8_t)(fuzz_byte(&input) - '0') % COUNT_OF(operations);
    ckpt_call call = {.started_ms = clock_steady_ms(),
                      .timeout_ms = INT32_MAX,
                      .cancel = server_script(input, watch)};
    void *store;
    require_ok(s3_ops.open(&store, &(ckpt_backend_traits){0}, "s3://bucket/p", NULL, &call));
    int rc = operations[chosen](store, &call);
    /* An empty listing would be taken for a store without checkpoints. */
    require(operations[chosen] != list || rc != CKPT_ENOTFOUND);
    s3_ops.close(store);
    return rc == CKPT_OK;
}

const struct fuzz_target fuzz_s3 = {"s3", seed, run};
