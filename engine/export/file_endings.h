/* What the ending of an export's destination promises about its contents. */
#ifndef ENGINE_EXPORT_FILE_ENDINGS_H
#define ENGINE_EXPORT_FILE_ENDINGS_H

#include <chunkpoint/chunkpoint.h>

/* Fails if the address is named like another format than this, where CKPT_FORMAT_SAFETENSORS stands
 * for any folder of them. A folder that exists, or has a final slash, may have any name. */
int file_endings_check(const char *address, ckpt_export_format format);

#endif
