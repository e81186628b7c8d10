/* Whole reads and writes of an open file. These return 0 or an errno value. */
#ifndef BASE_FILE_H
#define BASE_FILE_H

#include <stddef.h>
#include <stdint.h>

/* Gives ENODATA if the file ends first. */
int file_read_fully(int fd, void *bytes, size_t size, uint64_t offset);
int file_write_fully(int fd, const void *bytes, size_t size, uint64_t offset);

#endif
