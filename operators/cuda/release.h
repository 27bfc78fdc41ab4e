#pragma once

#include <functional>

// CUDA unloads itself when the process exits, and can crash a thread that frees something
// meanwhile. Any thread may do so: a transport's drops the last tensor that it has sent.
namespace cleave::cuda {

// Runs `free`, unless the process is exiting and takes everything with it.
void release(const std::function<void()>& free);
// Makes the exit wait for releases that have begun, and skip later ones. Exit handlers run latest
// first, so call it once each library has started and registered its own.
void end_releases_at_exit();

}  // namespace cleave::cuda
