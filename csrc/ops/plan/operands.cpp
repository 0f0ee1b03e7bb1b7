#include "ops/plan/operands.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>

#include <algorithm>
#include <bit>

namespace ltmatmul::ops {
namespace {

int64_t alignment_of(const Tensor& tensor) {
  const uintptr_t address = tensor.is_cuda() ? reinterpret_cast<uintptr_t>(tensor.const_data_ptr())
                                             : tensor.storage_offset() * tensor.itemsize();
  return int64_t{1} << std::countr_zero(address | 16U);
}

Tensor layout_of(const Tensor& example) {
  if (!example.defined()) return {};
  TORCH_CHECK(example.layout() == at::kStrided && !example.is_nested() && !example.is_neg(),
              "a plan takes plain strided tensors, but got ", describe(example));
  const int64_t offset = alignment_of(example) / example.element_size();
  const auto span = static_cast<int64_t>(
      at::detail::computeStorageNbytes(example.sizes(), example.strides(), /*itemsize=*/1, offset));
  Tensor layout(at::detail::empty_meta({span}, example.scalar_type()));
  layout.unsafeGetTensorImpl()->set_sizes_and_strides(example.sizes(), example.strides(), offset);
  layout._set_conj(example.is_conj());
  return layout;
}

// Only the strides of dimensions longer than 1 mean anything.
bool same_layout(const Tensor& a, const Tensor& b) {
  if (a.scalar_type() != b.scalar_type() || a.sizes() != b.sizes() || a.is_conj() != b.is_conj() ||
      a.is_neg() != b.is_neg()) {
    return false;
  }
  for (int64_t i = 0; i < a.dim(); ++i) {
    if (a.size(i) > 1 && a.stride(i) != b.stride(i)) return false;
  }
  return true;
}

// Whether each dimension steps past all that the ones with smaller strides reach.
bool has_distinct_elements(const Tensor& tensor) {
  std::vector<std::pair<int64_t, int64_t>> dimensions;
  for (int64_t i = 0; i < tensor.dim(); ++i) {
    if (tensor.size(i) > 1) dimensions.emplace_back(tensor.stride(i), tensor.size(i));
  }
  std::ranges::sort(dimensions);
  int64_t reach = 0;
  for (const auto& [stride, size] : dimensions) {
    if (stride <= reach) return tensor.numel() == 0;
    reach += stride * (size - 1);
  }
  return true;
}

std::string describe_layout(const Tensor& tensor) {
  if (!tensor.defined()) return "None";
  return c10::str(tensor.is_conj() ? "conjugated " : "", name_of(tensor.scalar_type()), " ",
                  tensor.sizes(), " with strides ", tensor.strides(), " and ", alignment_of(tensor),
                  "-byte alignment");
}

void check_dtypes(const PlanTensors& tensors, const lt::EpilogueInfo& epilogue) {
  const Tensor& a = tensors[kA];
  const auto is_number = [](ScalarType dtype) {
    return is_served(dtype) || dtype == at::kComplexFloat || dtype == at::kComplexDouble;
  };
  for (const PlanOperand operand : {kA, kBias, kAux, kSums}) {
    const Tensor& tensor = tensors[operand];
    TORCH_CHECK(!tensor.defined() || is_number(tensor.scalar_type()) ||
                    (operand == kAux && epilogue.has_mask()) ||
                    (operand == kA && is_narrow(tensor.scalar_type())),
                kPlanOperandNames[operand], " must be floating point or complex, but got ",
                describe_layout(tensor));
  }
  if (!is_fp8(a.scalar_type()) || !is_fp8(tensors[kB].scalar_type()))
    check_same_kind("b", tensors[kB], "a", a);
  const Tensor& out = tensors[kOut];
  if (!is_narrow(out.scalar_type())) check_same_kind("c", tensors[kC], "out", out);
}

}  // namespace

PlanTensors plan_tensors(const std::vector<MaybeTensor>& tensors) {
  PlanTensors result;
  TORCH_CHECK(tensors.size() == result.size(), "a plan takes ", result.size(), " tensors, but got ",
              tensors.size());
  std::ranges::transform(tensors, result.begin(), or_undefined);
  return result;
}

PlanLayouts::PlanLayouts(const PlanTensors& examples, const lt::EpilogueInfo& epilogue,
                         PlanDtypes dtypes)
    : epilogue_(&epilogue) {
  TORCH_CHECK(examples[kA].defined() && examples[kB].defined(), "a and b must be tensors, but got ",
              describe(examples[kA]), " and ", describe(examples[kB]));
  const Tensor none;
  const MatmulSizes sizes =
      check_matmul_sizes({examples[kA], examples[kB], examples[kBias],
                          is_written(kAux) ? none : examples[kAux], examples[kC]},
                         epilogue);
  std::ranges::transform(examples, layouts_.begin(), layout_of);

  const auto settle = [&](PlanOperand output, const at::SymDimVector& wanted,
                          std::optional<ScalarType> asked, ScalarType fallback) {
    Tensor& layout = layouts_[output];
    const ScalarType dtype = asked.value_or(layout.defined() ? layout.scalar_type() : fallback);
    const Tensor dense(at::detail::empty_meta(C10_AS_INTARRAYREF_SLOW(wanted), dtype));
    if (!layout.defined()) layout = dense;
    TORCH_CHECK(layout.sizes() == dense.sizes() && layout.scalar_type() == dtype,
                kPlanOperandNames[output], " must be ", name_of(dtype), " ", dense.sizes(),
                ", but got ", describe(examples[output]));
    TORCH_CHECK(has_distinct_elements(layout), kPlanOperandNames[output],
                " must not overlap itself, but got ", describe_layout(layout));
  };
  if (!dtypes.out && examples[kOut].defined()) dtypes.out = examples[kOut].scalar_type();
  ScalarType out_dtype = examples[kA].scalar_type();
  at::SymDimVector out_sizes = sizes.out;
  if (is_fp4(out_dtype) && dtypes.out == out_dtype) {
    const int64_t n = examples[kB].size(-1);
    TORCH_CHECK(n % 2 == 0, "an FP4 output holds two columns in each element, but got N = ", n);
    out_sizes.back() = n / 2;
  } else {
    out_dtype = checked_out_dtype(examples[kA], dtypes.out);
  }
  settle(kOut, out_sizes, out_dtype, out_dtype);
  if (is_narrow(out_dtype)) out_dtype = at::kBFloat16;  // for aux and sums
  if (is_written(kAux)) {
    settle(kAux, sizes.aux, epilogue.has_mask() ? at::kByte : dtypes.aux, out_dtype);
  }
  if (is_written(kSums)) settle(kSums, sizes.sums, dtypes.sums, out_dtype);
  for (const auto& [operand, dtype] :
       {std::pair{kBias, dtypes.sums}, std::pair{kAux, dtypes.aux}}) {
    TORCH_CHECK(!dtype || !layouts_[operand].defined() || layouts_[operand].scalar_type() == *dtype,
                kPlanOperandNames[operand], "_dtype is ", name_of(*dtype), ", but ",
                kPlanOperandNames[operand], " is ", describe_layout(layouts_[operand]));
  }
  check_dtypes(layouts_, epilogue);
}

int64_t PlanLayouts::alignment(PlanOperand operand) const {
  return alignment_of(layouts_[operand]);
}

bool PlanLayouts::is_written(PlanOperand operand) const {
  return operand == kOut || (operand == kAmax && layouts_[kAmax].defined()) ||
         (operand == kAux && epilogue_->aux == lt::Aux::kWritten) ||
         (operand == kSums && epilogue_->writes_sum());
}

void PlanLayouts::check_one(PlanOperand operand, const Tensor& tensor, at::Device device) const {
  if (!tensor.defined() && (is_written(operand) || !layouts_[operand].defined())) return;
  const char* name = kPlanOperandNames[operand];
  TORCH_CHECK(!tensor.defined() || tensor.device() == device, "the plan runs on ", device, ", but ",
              name, " is ", describe(tensor));
  TORCH_CHECK(tensor.defined() && layouts_[operand].defined() &&
                  same_layout(tensor, layouts_[operand]) &&
                  alignment_of(tensor) >= alignment(operand),
              "the plan's ", name, " is ", describe_layout(layouts_[operand]), ", but got ",
              describe_layout(tensor));
}

void PlanLayouts::check(const PlanTensors& tensors, at::Device device) const {
  for (uint8_t i = kA; i < kWorkspace; ++i) check_one(PlanOperand{i}, tensors[i], device);
  for (const PlanOperand output : {kOut, kAux, kSums, kOutBlockScale, kAmax, kWorkspace}) {
    if (!tensors[output].defined() || (output == kAux && !is_written(kAux))) continue;
    for (uint8_t other = kA; other <= kWorkspace; ++other) {
      if (other == output || !tensors[other].defined()) continue;
      const bool same_start = tensors[output].const_data_ptr() == tensors[other].const_data_ptr();
      const bool accumulates = output == kOut && other == kC && same_start &&
                               same_layout(tensors[output], tensors[other]);
      const bool overlaps = same_start || at::get_overlap_status(tensors[output], tensors[other]) ==
                                              at::MemOverlapStatus::Partial;
      TORCH_CHECK(accumulates || !overlaps || tensors[output].numel() == 0,
                  kPlanOperandNames[output], " must not overlap ", kPlanOperandNames[other],
                  ", but they are ", describe(tensors[output]), " and ", describe(tensors[other]),
                  " in the same memory");
    }
  }
}

}  // namespace ltmatmul::ops
