// The CUDA kernels of steps.h's ops.
#include <ATen/cuda/CUDAContextLight.h>
#include <torch/library.h>

#include <algorithm>
#include <limits>

#include "common/lora.h"
#include "kernels/lora/lora_kernels.h"
#include "lt/error.h"
#include "ops/gemm/records.h"
#include "ops/lora/steps.h"
#include "ops/routes/multiply.h"

namespace ltmatmul::ops {
namespace {

constexpr std::array kRoleNames{"forward", "grad_input", "grad_weight"};

Matrix rows_in(const Tensor& tensor) { return matrix_of(tensor, Order::kRowMajor); }

Tensor cuda_product(const Product& product) {
  const Context context(product.a.device(), backward_policy(product.policy));
  const at::DimVector sizes(C10_AS_INTARRAYREF_SLOW(product.sizes()));
  const bool over_tokens = product.role == Role::kGradWeight;
  const Matrix a =
      matrix_of(product.a, context.policy().batch_invariant ? Order::kRowMajor : Order::kAny);
  const Matrix b = matrix_of(product.b);
  const Tensor& addend = product.addend;
  Gemm gemm{
      .a = over_tokens ? a.t() : a,
      .b = product.role == Role::kForward ? b.t() : b,
      .out = matrix_of(context.empty(sizes, product.dtype())),
      .c = rows_in(!addend.defined() || addend.sizes() == sizes ? addend : addend.expand(sizes)),
      .alpha = product.alpha,
      .tokens = over_tokens ? Tokens::kInner : Tokens::kRows};
  multiply(context, gemm, {kRoleNames.at(static_cast<size_t>(product.role))});
  return std::move(gemm.out.owner);
}

void add_sum(kernels::PartSums& sums, const kernels::PartSum& sum) {
  TORCH_INTERNAL_ASSERT(sums.size < kernels::kMostPartSums);
  sums.at[sums.size++] = sum;
}

void launch_sums(const Context& context, const kernels::PartSums& sums) {
  lt::require(kernels::sum_parts(sums, context.queue()), "the kernel that sums parts");
}

// Our kernel makes all the copies of contiguous float32 factors in one launch.
std::vector<Tensor> cuda_factors(at::TensorList factors, ScalarType dtype, bool stacks) {
  const auto is_served = [](const Tensor& factor) {
    return factor.scalar_type() == at::kFloat && factor.is_contiguous();
  };
  if (dtype == at::kDouble || !std::ranges::all_of(factors, is_served)) {
    return composed_factors(factors, dtype, stacks);
  }
  const Context context(factors[0].device());
  std::vector<Tensor> copies;
  kernels::PartSums casts;
  for (size_t i = 0; i < factors.size(); ++i) {
    const Tensor& factor = factors[i];
    const bool is_below = stacks && i == 1;
    const int64_t rows = factor.size(0) + (stacks && i == 0 ? factors[1].size(0) : 0);
    if (!is_below) copies.push_back(context.empty({rows, factor.size(1)}, dtype));
    const int64_t skipped = is_below ? factors[0].numel() * copies[0].element_size() : 0;
    add_sum(casts, {.parts = factor.const_data_ptr<float>(),
                    .extent = {1, factor.numel(), matrix_of(copies.back()).extent().dtype},
                    .out = {static_cast<char*>(copies.back().mutable_data_ptr()) + skipped,
                            factor.numel()}});
  }
  launch_sums(context, casts);
  return copies;
}

kernels::DropoutMask mask_of(const Mask& mask) {
  if (!mask) return {};
  return {mask.seed.const_data_ptr<int64_t>(), mask.stream * kStreamLength,
          dropout_threshold(mask.dropout)};
}

Tensor cuda_dropout(const Tensor& input, const Mask& mask, const Tensor& addend) {
  const Context context(input.device());
  Matrix out = matrix_of(context.empty(input.sizes(), input.scalar_type()));
  lt::require(kernels::dropout({out.extent(), mask_of(mask), rows_in(input).as_rows(),
                                rows_in(addend).as_rows(), out.as_rows()},
                               context.queue()),
              "the dropout kernel");
  return std::move(out.owner);
}

// One launch of the hidden layer's kernel, and one that adds up its parts.
class HiddenKernel {
 public:
  HiddenKernel(const Context& context, const Hidden& hidden, const Tensor& grad = {},
               const Tensor& grad_last_low = {})
      : context_(context),
        hidden_(hidden),
        is_packed_(hidden.kind == LoraKind::kPacked),
        first_(held(hidden.first)) {
    args_.extent = first_.extent();
    args_.extent.columns /= is_packed_ ? 2 : 1;
    args_.activation = hidden.activation;
    std::tie(args_.gate, args_.up) = sides(first_.as_rows(), held(hidden.up).as_rows());
    args_.grad = held(grad).as_rows();
    args_.mask = mask_of(hidden.mask);
    args_.of_gate = adapter_of(hidden.first_low, hidden.first_b, /*is_b=*/true);
    args_.of_up =
        is_packed_ ? args_.of_gate : adapter_of(hidden.up_low, hidden.up_b, /*is_b=*/true);
    args_.of_last = adapter_of(grad_last_low, hidden.last_a, /*is_b=*/false);
    if (is_packed_) {
      kernels::HiddenAdapter& second = second_half();
      second.factor = static_cast<const uint16_t*>(second.factor) + half_factor();
    }
  }

  [[nodiscard]] bool is_served() const {
    constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
    const auto fits = [](const kernels::Rows& rows) {
      return (reinterpret_cast<uintptr_t>(rows.data) | 2 * rows.ld) % 16 == 0 &&
             rows.ld <= kLargest;
    };
    const cudaDeviceProp* device = at::cuda::getDeviceProperties(context_.device().index());
    return context_.policy().forward != Route::kUnfused && first_.owner.numel() > 0 &&
           first_.rows <= kLargest && is_16_bit(first_.dtype()) && args_.extent.columns % 8 == 0 &&
           fits(args_.gate) && fits(args_.up) && fits(args_.grad) &&
           std::max({args_.of_gate.rank, args_.of_up.rank, args_.of_last.rank}) <=
               kMostRankInActivation &&
           kernels::hidden_shared_bytes(args_) <= device->sharedMemPerBlockOptin;
  }

  TensorPair forward(double last_scale) {
    Tensor out = rows_like(args_.extent.columns);
    args_.out = matrix_of(out).as_rows();
    Tensor low;
    if (hidden_.last_a.defined()) {
      low = rows_like(args_.of_last.rank);
      sum_lows(args_.of_last, 1, last_scale, matrix_of(low).as_rows());
    }
    args_.slabs = kernels::hidden_slabs(args_, context_.queue());
    launch(Role::kForward);
    return {std::move(out), std::move(low)};
  }

  HiddenGradients backward(const HiddenBackward& given) {
    args_.slabs = kernels::hidden_slabs(args_, context_.queue());
    const Tensor grad_first = rows_like(first_.columns);
    const Tensor grad_up = hidden_.up.defined() ? rows_like(first_.columns) : Tensor();
    std::tie(args_.out, args_.out_up) =
        sides(matrix_of(grad_first).as_rows(), matrix_of(grad_up).as_rows());

    kernels::HiddenAdapter& of_first =
        is_packed_ && !hidden_.gate_first ? args_.of_up : args_.of_gate;
    const int64_t ranks = of_first.rank + (is_packed_ ? 0 : args_.of_up.rank);
    Tensor lows;
    if (hidden_.first_b.defined() || hidden_.up_b.defined()) {
      lows = rows_like(ranks);
      auto* const data = static_cast<uint16_t*>(lows.mutable_data_ptr());
      sum_lows(of_first, is_packed_ ? 2 : 1, given.first_scale, {data, ranks});
      if (!is_packed_) sum_lows(args_.of_up, 1, given.up_scale, {data + of_first.rank, ranks});
    }
    const ScalarType dtype = given.wide ? at::kFloat : first_.dtype();
    HiddenGradients grads{grad_first,
                          grad_up,
                          lows,
                          sum_factor(of_first, hidden_.first_b, dtype),
                          sum_factor(args_.of_up, hidden_.up_b, dtype),
                          sum_factor(args_.of_last, hidden_.last_a, dtype)};
    if (is_packed_ && of_first.rank > 0) {  // the halves' parts belong to one adapter
      kernels::HiddenAdapter& second = second_half();
      second.low_parts = of_first.low_parts + low_parts_size(of_first);
      second.factor_parts = of_first.factor_parts + half_factor();
      second.slab_stride = of_first.slab_stride;
    }
    launch(Role::kGradInput);
    return grads;
  }

 private:
  // A copy, if one is made, lives until the launch.
  Matrix held(const Tensor& tensor) {
    Matrix matrix = rows_in(tensor);
    held_.push_back(matrix.owner);
    return matrix;
  }

  [[nodiscard]] std::pair<kernels::Rows, kernels::Rows> sides(kernels::Rows first,
                                                              kernels::Rows up) const {
    if (!is_packed_) return {first, up};
    const kernels::Rows second{static_cast<uint16_t*>(first.data) + args_.extent.columns, first.ld};
    return hidden_.gate_first ? std::pair(first, second) : std::pair(second, first);
  }

  kernels::HiddenAdapter& second_half() { return hidden_.gate_first ? args_.of_up : args_.of_gate; }
  [[nodiscard]] int64_t half_factor() const { return args_.extent.columns * args_.of_gate.rank; }

  kernels::HiddenAdapter adapter_of(const Tensor& low, const Tensor& factor, bool is_b) {
    if (!factor.defined()) return {};
    const int64_t rank = factor.size(is_b ? 1 : 0);
    return {.rank = static_cast<int>(rank),
            .factor = held(factor.contiguous()).data(),
            .column_stride = is_b ? rank : 1,
            .rank_stride = is_b ? 1 : factor.size(1),
            .low = held(low).as_rows()};
  }

  [[nodiscard]] Tensor rows_like(int64_t columns) const {
    at::DimVector sizes(hidden_.first.sizes());
    sizes.back() = columns;
    return context_.empty(sizes, first_.dtype());
  }

  float* parts(int64_t size) {
    return static_cast<float*>(scratch_.emplace_back(context_.scratch(size * sizeof(float))).get());
  }

  [[nodiscard]] int64_t low_parts_size(const kernels::HiddenAdapter& adapter) const {
    return kernels::hidden_tiles(args_.extent) * args_.extent.rows * adapter.rank;
  }

  void sum_lows(kernels::HiddenAdapter& adapter, int64_t halves, double scale, kernels::Rows out) {
    adapter.low_parts = parts(halves * low_parts_size(adapter));
    add_sum(sums_, {adapter.low_parts,
                    halves * kernels::hidden_tiles(args_.extent),
                    {args_.extent.rows, adapter.rank, args_.extent.dtype},
                    static_cast<float>(scale),
                    out});
  }

  Tensor sum_factor(kernels::HiddenAdapter& adapter, const Tensor& factor, ScalarType dtype) {
    if (!factor.defined()) return {};
    Matrix grad = matrix_of(context_.empty(factor.sizes(), dtype));
    adapter.slab_stride = factor.numel();
    adapter.factor_parts = parts(args_.slabs * factor.numel());
    add_sum(sums_, {adapter.factor_parts, args_.slabs, grad.extent(), 1, grad.as_rows()});
    return std::move(grad.owner);
  }

  void launch(Role role) const {
    lt::require(kernels::adapted_hidden(args_, context_.queue()), "the adapted hidden kernel");
    launch_sums(context_, sums_);
    if (!is_recording()) return;
    const int64_t ranks = args_.of_gate.rank + args_.of_up.rank + args_.of_last.rank;
    record({kRoleNames.at(static_cast<size_t>(role)), args_.extent.rows, ranks,
            args_.extent.columns, first_.dtype(), Route::kFused, false, "none"});
  }

  const Context& context_;
  const Hidden& hidden_;
  c10::SmallVector<Tensor, 10> held_;
  c10::SmallVector<c10::DataPtr, 5> scratch_;
  bool is_packed_;
  Matrix first_;
  kernels::AdaptedHidden args_;
  kernels::PartSums sums_;
};

TensorPair cuda_hidden(const Hidden& hidden, double last_scale) {
  const Context context(hidden.first.device());
  HiddenKernel kernel(context, hidden);
  return kernel.is_served() ? kernel.forward(last_scale) : composed_hidden(hidden, last_scale);
}

HiddenGradients cuda_hidden_backward(const HiddenBackward& args) {
  const Context context(args.grad.device(), backward_policy(args.policy));
  HiddenKernel kernel(context, args.hidden, args.grad, args.grad_last_low);
  return kernel.is_served() ? kernel.backward(args) : composed_hidden_backward(args);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("_lora_product", product_op<cuda_product>);
  m.impl("_lora_factors", cuda_factors);
  m.impl("_lora_dropout", dropout_op<cuda_dropout>);
  m.impl("_lora_hidden", hidden_op<cuda_hidden>);
  m.impl("_lora_hidden_backward", hidden_backward_op<cuda_hidden_backward>);
}

}  // namespace ltmatmul::ops
