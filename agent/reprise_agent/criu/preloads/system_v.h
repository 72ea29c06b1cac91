#pragma once

#include <stdbool.h>

/* Whether the job has any, if `process` is the folder in /proc of one of its processes. */
bool has_system_v_objects(int process);
