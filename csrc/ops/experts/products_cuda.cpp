// The routes of the grouped products.
#include <ATen/ops/_grouped_mm.h>

#include <algorithm>

#include "kernels/gemm/hopper/grouped.h"
#include "lt/error.h"
#include "lt/library.h"
#include "ops/experts/cuda.h"
#include "ops/gemm/hopper.h"
#include "ops/gemm/records.h"
#include "ops/routes/choice.h"
#include "ops/routes/multiply.h"

namespace ltmatmul::ops::experts {
namespace {

namespace hopper = kernels::hopper;

// Of FP8 weights, so many bytes of 16-bit copies exist at a time, or one expert's.
constexpr int64_t kMostDequantizedBytes = int64_t{1} << 30;

constexpr int64_t kMostGroupsOfPyTorch = 1023;

// What decides the routes that can run, for both kinds of product.
struct Step {
  const Context& context;
  kernels::Groups groups;
  int64_t n, k;
  ScalarType dtype;
  bool aligned;  // the weight's address
  const Tensor& offsets;
  const char* label;

  [[nodiscard]] bool is_empty() const { return groups.rows == 0 || n == 0 || k == 0; }
  [[nodiscard]] bool may_vary() const { return !context.policy().batch_invariant; }
  [[nodiscard]] bool suits_tensor_cores() const {
    return is_16_bit(dtype) && aligned && !is_empty() && (n | k) % 8 == 0;
  }
};

struct ProductStep : Step {
  const Product& args;
  Tensor weight;  // dense, or its transpose is
  bool transposed;
  Tensor bias;

  [[nodiscard]] bool is_fp8() const { return args.scale.defined(); }
  [[nodiscard]] int groups_at_a_time() const {
    const int64_t bytes = std::max<int64_t>(n * k * args.input.element_size(), 1);
    const int64_t most = is_fp8() ? kMostDequantizedBytes / bytes : groups.count;
    return static_cast<int>(std::clamp<int64_t>(most, 1, groups.count));
  }
};

struct OuterStep : Step {
  const Outer& args;
};

// An operand as a route reads it.
struct Operand {
  Tensor rows, sources;  // without sources, the rows are in their groups already

  [[nodiscard]] hopper::Sources numbered() const {
    return {sources.defined() ? sources.const_data_ptr<int32_t>() : nullptr, rows.size(0)};
  }
};

Operand operand_of(const Tensor& rows, const Tensor& sources, const Tensor& places, bool copies) {
  if (sources.defined() && copies) return {cuda_gather_rows(rows, sources, places)};
  return {dense(rows), dense(sources)};
}

// Our GEMM can gather an operand of outer products as it loads. That is slower than loading a copy,
// and repays the copy only where the other operand is no wider.
bool gathers_in_kernel(const OuterStep& step, Route route) {
  const bool pays = step.args.gathers_left ? step.n >= step.k : step.k >= step.n;
  return route == Route::kGrouped && (pays || step.context.policy().gate == route);
}

// Computes the products, or on the library's routes what those leave: zeros and biases.
template <typename Launch, typename... Sources>
bool try_launch(const Context& context, Route route, const Launch& launch, Sources... sources) {
  if (route == Route::kGrouped) {
    return was_launched(hopper::grouped_product(launch, sources..., carved_queue(context)),
                        "the grouped GEMM");
  }
  lt::require(route == Route::kTiled ? kernels::tiled_product(launch, context.queue())
                                     : kernels::complete_product(launch, context.queue()),
              "the grouped product");
  return true;
}

template <typename AnyStep>
bool can_group(const AnyStep& step, Route /*route*/) {
  const int64_t count = step.groups.count;
  return hopper::is_available(step.context.queue()) && step.suits_tensor_cores() &&
         count * std::max(step.n, step.k) <= hopper::kLargestSize;
}

// Elsewhere PyTorch's op is a loop of its own, outside our fault filter.
template <typename AnyStep>
bool can_use_pytorch(const AnyStep& step, Route /*route*/) {
  if constexpr (std::is_same_v<AnyStep, ProductStep>) {
    if (step.groups_at_a_time() < step.groups.count) return false;
  }
  const int capability = step.context.queue().compute_capability;
  return (capability == 90 || capability == 100) && step.dtype == at::kBFloat16 &&
         step.suits_tensor_cores() && step.groups.count <= kMostGroupsOfPyTorch && step.may_vary();
}

template <typename AnyStep>
bool can_loop(const AnyStep& step, Route /*route*/) {
  return !step.is_empty() && step.may_vary() &&
         !lt::cublaslt().is_capturing(step.context.queue().stream);
}

bool can_stream(const ProductStep& step, Route /*route*/) {
  const bool scales_suit =
      !step.is_fp8() || (step.k % 16 == 0 && step.args.scale.size(2) <= blocks_in(step.k));
  return is_16_bit(step.dtype) && step.aligned && !step.transposed && !step.is_empty() &&
         step.k % 8 == 0 && step.k <= hopper::kLargestSize && scales_suit && step.may_vary();
}

// For the matrices as they lie in memory.
kernels::StackScales scales_of(const ProductStep& step) {
  if (!step.is_fp8()) return {};
  const Tensor& scale = step.args.scale;
  const auto stride = [&](int64_t dim) { return scale.size(dim) == 1 ? 0 : scale.stride(dim); };
  const auto shift = [&](int64_t dim) {
    return scale.size(dim) == step.weight.size(dim) ? 0 : std::countr_zero(uint64_t{kScaleBlock});
  };
  const int64_t rows = step.transposed ? 2 : 1;
  return {scale.const_data_ptr<float>(),
          stride(0),
          stride(rows),
          stride(3 - rows),
          shift(rows),
          shift(3 - rows)};
}

kernels::GroupedProduct launch_of(const ProductStep& step, const Tensor& input, const Tensor& out) {
  return {step.groups,     step.n,
          step.k,          dtype_of(input),
          data_of(input),  data_of(step.weight),
          step.transposed, data_of(step.bias),
          data_of(out)};
}

std::optional<Results> recorded(const Step& step, Route route, std::array<int64_t, 3> mkn,
                                ScalarType dtype, bool biased, Tensor out) {
  if (is_recording() && route != Route::kLooped) {
    record({step.label, mkn[0], mkn[1], mkn[2], dtype, route, false, biased ? "bias" : "none",
            route == Route::kGroupedMm ? "PyTorch's" : "ours"});
  }
  return Results{std::move(out)};
}

std::optional<Results> recorded(const ProductStep& step, Route route, Tensor out) {
  return recorded(step, route, {step.groups.rows, step.k, step.n}, step.weight.scalar_type(),
                  step.bias.defined(), std::move(out));
}

// Calls visit(group, first row, rows) for the groups that are covered and not empty. The host
// waits.
template <typename Visitor>
void for_each_group(const Tensor& offsets, const kernels::Groups& groups, Visitor visit) {
  const Tensor on_host = offsets.cpu();
  const auto* const ends = on_host.const_data_ptr<int32_t>();
  for (int group = groups.first; group < std::min(groups.last, groups.count); ++group) {
    const int start = group == 0 ? 0 : ends[group - 1];
    if (ends[group] != start) visit(group, start, ends[group] - start);
  }
}

std::optional<Results> stream(const ProductStep& step, Route route, bool /*timed*/) {
  const Tensor input = dense(step.args.input);
  const Tensor sources = dense(step.args.sources);
  Tensor out = step.context.empty({step.groups.rows, step.n}, step.dtype);
  lt::require(
      kernels::streamed_product({launch_of(step, input, out), scales_of(step),
                                 static_cast<const int32_t*>(data_of(sources)), input.size(0)},
                                step.context.queue()),
      "the streamed grouped product");
  return recorded(step, route, std::move(out));
}

// The weights of these groups in the input's dtype. Those of empty groups may be left unwritten.
Tensor real_weights(const ProductStep& step, const kernels::Groups& groups) {
  if (!step.is_fp8()) return step.weight;
  const int64_t count = std::min(groups.last, groups.count) - groups.first;
  const auto [rows, columns] =
      step.transposed ? std::pair(step.k, step.n) : std::pair(step.n, step.k);
  const Tensor real = step.context.empty({count, rows, columns}, step.dtype);
  lt::require(kernels::dequantize_stack({groups,
                                         {rows, columns, dtype_of(real)},
                                         data_of(step.weight),
                                         scales_of(step),
                                         data_of(real)},
                                        step.context.queue()),
              "the dequantisation of experts");
  return step.transposed ? real.mT() : real;
}

std::optional<Results> multiply_groups(const ProductStep& step, Route route, bool /*timed*/) {
  const Context& context = step.context;
  const Product& args = step.args;
  const Tensor input = operand_of(args.input, args.sources, args.places, /*copies=*/true).rows;
  Tensor out;
  if (route != Route::kGroupedMm) out = context.empty({step.groups.rows, step.n}, step.dtype);
  kernels::Groups groups = step.groups;
  for (; groups.first < groups.count; groups.first = groups.last) {
    groups.last = groups.first + step.groups_at_a_time();
    if (groups.last >= groups.count) groups.last = groups.count + 1;
    const Tensor weight = real_weights(step, groups);
    if (route == Route::kGroupedMm) {
      out = at::_grouped_mm(input, weight.mT(), step.offsets);
    } else if (route == Route::kLooped) {
      for_each_group(step.offsets, groups, [&](int group, int start, int rows) {
        multiply(context,
                 {matrix_of(input.narrow(0, start, rows)),
                  matrix_of(weight.select(0, group - groups.first)).t(),
                  matrix_of(out.narrow(0, start, rows))},
                 {step.label, route});
      });
    }
    kernels::GroupedProduct launch = launch_of(step, input, out);
    launch.groups = groups;
    launch.weight = data_of(weight);
    if (!try_launch(context, route, launch)) return std::nullopt;
  }
  return recorded(step, route, std::move(out));
}

std::optional<Results> multiply_outer(const OuterStep& step, Route route, bool /*timed*/) {
  const Context& context = step.context;
  const Outer& args = step.args;
  const bool copies = !gathers_in_kernel(step, route);
  const Operand left =
      operand_of(args.left, args.gathers_left ? args.sources : Tensor(), args.places, copies);
  const Operand right =
      operand_of(args.right, args.gathers_left ? Tensor() : args.sources, args.places, copies);
  Tensor out = route == Route::kGroupedMm
                   ? at::_grouped_mm(left.rows.t(), right.rows, step.offsets)
                   : context.empty({step.groups.count, step.n, step.k}, step.dtype);
  if (route == Route::kLooped) {
    for_each_group(step.offsets, step.groups, [&](int group, int start, int rows) {
      multiply(context,
               {.a = matrix_of(left.rows.narrow(0, start, rows)).t(),
                .b = matrix_of(right.rows.narrow(0, start, rows)),
                .out = matrix_of(out.select(0, group)),
                .tokens = Tokens::kInner},
               {step.label, route});
    });
  }
  const kernels::OuterProducts launch{
      step.groups,         step.n,      step.k, dtype_of(out), data_of(left.rows),
      data_of(right.rows), data_of(out)};
  if (!try_launch(context, route, launch, left.numbered(), right.numbered())) return std::nullopt;
  return recorded(step, route, {step.n, step.groups.rows, step.k}, step.dtype, false,
                  std::move(out));
}

// From the fastest for many rows. The last two wait for the host, and use no tensor cores.
constexpr auto kProductRoutes = std::to_array<RouteRow<ProductStep>>({
    {Route::kGrouped, can_group, multiply_groups},
    {Route::kGroupedMm, can_use_pytorch, multiply_groups},
    {Route::kLooped, can_loop, multiply_groups},
    {Route::kStreamed, can_stream, stream},
    {Route::kTiled, always, multiply_groups},
});

constexpr auto kOuterRoutes = std::to_array<RouteRow<OuterStep>>({
    {Route::kGrouped, can_group, multiply_outer},
    {Route::kGroupedMm, can_use_pytorch, multiply_outer},
    {Route::kLooped, can_loop, multiply_outer},
    {Route::kTiled, always, multiply_outer},
});

// Streaming reads a weight again for each eight rows. The other routes read it once, after a copy
// if it is FP8. On an H100 with 128 experts of 2048x768, our GEMM is ahead from between 2 and 8
// rows in a group on. At 32 rows, streamed FP8 takes 0.64 of the time of a copy and that GEMM.
bool prefers_streaming(const ProductStep& step) {
  const int64_t without_copy = can_group(step, Route::kGrouped) ? 4 : 16;
  return step.groups.rows <= (step.is_fp8() ? 48 : without_copy) * step.groups.count;
}

}  // namespace

Tensor cuda_product(const Product& args) {
  const Context context(args.input.device(),
                        args.policy ? backward_policy(*args.policy) : current_policy());
  const bool transposed = !args.weight.is_contiguous() && args.weight.mT().is_contiguous();
  const Tensor weight = transposed ? args.weight : args.weight.contiguous();
  const Tensor offsets = args.offsets.contiguous();
  const int64_t rows = (args.sources.defined() ? args.sources : args.input).size(0);
  const ProductStep step{
      {context, groups_of(offsets, rows), weight.size(1), weight.size(2), args.input.scalar_type(),
       is_aligned(weight), offsets, args.policy ? "grad_input" : "forward"},
      args,
      weight,
      transposed,
      dense(args.bias)};
  const Route preferred = prefers_streaming(step) ? Route::kStreamed : Route::kPlain;
  return std::move(run_step(kProductRoutes, step, {preferred, context.policy().gate})[0]);
}

Tensor cuda_outer_products(const Outer& args) {
  const Context context(args.left.device(), backward_policy(args.policy));
  const Tensor ends = args.offsets.contiguous();
  const int64_t rows = (args.sources.defined() ? args.sources : args.left).size(0);
  const OuterStep step{{context, groups_of(ends, rows), args.left.size(1), args.right.size(1),
                        args.left.scalar_type(), true, ends, "grad_weight"},
                       args};
  return std::move(run_step(kOuterRoutes, step, {Route::kPlain, context.policy().gate})[0]);
}

}  // namespace ltmatmul::ops::experts
