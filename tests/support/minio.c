/* Criterion runs each test in a process of its own, so each may change its environment. */
#include "tests/support/minio.h"

#include "base/system.h"
#include "base/text.h"
#include "tests/support/scratch.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

void minio_forget_aws(void)
{
    for (size_t i = 0; environ[i];) {
        if (text_starts_with(environ[i], "AWS_"))
            unsetenv(scratch_format("%.*s", (int)strcspn(environ[i], "="), environ[i]));
        else
            i++;
    }
    setenv("AWS_EC2_METADATA_DISABLED", "true", 1);
    setenv("AWS_CONFIG_FILE", "/dev/null", 1);
    setenv("AWS_SHARED_CREDENTIALS_FILE", "/dev/null", 1);
    setenv("no_proxy", "*", 1);
}

static const char *published(const char *server, const char *name)
{
    const char *value = getenv(scratch_format("CHUNKPOINT_TEST_%s_%s", server, name));
    return value ? value : "";
}

static const char *address_on(const char *server, const char *starter)
{
    if (!*published(server, "ENDPOINT"))
        cr_skip_test("there is no server: use tests/run or %s", starter);
    minio_forget_aws();
    setenv("AWS_ENDPOINT_URL", published(server, "ENDPOINT"), 1);
    setenv("AWS_ACCESS_KEY_ID", published(server, "ACCESS_KEY"), 1);
    setenv("AWS_SECRET_ACCESS_KEY", published(server, "SECRET_KEY"), 1);
    uint64_t name;
    expect_ok(random_fill(&name, sizeof name));
    return scratch_format("s3://%s/%016" PRIx64 "/a store", published(server, "BUCKET"), name);
}

const char *minio_address(void)
{
    return address_on("S3", "tools/with-minio");
}

const char *seaweedfs_address(void)
{
    return address_on("SEAWEEDFS", "tools/with-seaweedfs");
}
