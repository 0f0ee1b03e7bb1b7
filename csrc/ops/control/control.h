// What stands behind the ops for the cache, plan files, tuning's progress and `explain`. Either
// cuda.cpp or cpu_only.cpp defines it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace ltmatmul::ops::control {

using Row = std::vector<int64_t>;
using Table = std::vector<Row>;
using Names = std::vector<std::string>;
using Choices = std::tuple<Table, Table, Table, Names>;  // as the arguments of load_tuned

int64_t cublaslt_version();

Row info();  // hits, misses, capacity and size
void set_capacity(size_t capacity);
void clear();

Choices tuned_choices();
void load_tuned(const Table& problems, const Table& algorithms, const Table& steps,
                const Names& routes);

std::tuple<int64_t, std::string> progress();  // finished contests, and the current one's label

// The op, m, k, n, dtype, route, whether it was padded, epilogue and algorithm of a GEMM.
using Launch = std::tuple<std::string, int64_t, int64_t, int64_t, std::string, std::string, bool,
                          std::string, std::string>;
std::vector<Launch> take_launches(bool keep_recording);

}  // namespace ltmatmul::ops::control
