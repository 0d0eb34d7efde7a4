// Worker threads. Not OpenMP: Apple's compiler lacks it, and a second runtime beside torch's
// own aborts the process.
#pragma once

#include <functional>

namespace aag {

// Runs body(task, worker) for each task below `tasks`, with worker < threads, and denormals
// flushed to zero. The first exception is rethrown. Calls from several threads take turns.
void parallel_for(int threads, int tasks, const std::function<void(int, int)>& body);

}  // namespace aag
