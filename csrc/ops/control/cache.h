// What stands behind the ops for the cache and plan files. Either cuda/ or cpu_only/ defines it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

namespace ltmatmul::ops::cache {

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

}  // namespace ltmatmul::ops::cache
