// The object behind Python's Plan: one cuBLASLt call, outside the plan cache.
#include <ATen/cuda/CUDADataType.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/reciprocal.h>
#include <c10/cuda/CUDAFunctions.h>
#include <torch/custom_class.h>

#include <atomic>
#include <memory>

#include "common/rounding.h"
#include "lt/error.h"
#include "lt/plan_cache.h"
#include "ops/gemm/algorithms.h"
#include "ops/plan/request.h"
#include "ops/plan/scales.h"

namespace ltmatmul::ops {
namespace {

constexpr int64_t kMostCandidates = 128;

// The GPU of the real examples, else the one asked for. Its index may be open.
at::Device device_of(const PlanTensors& examples, std::optional<at::Device> asked) {
  at::Device device = asked.value_or(at::kCUDA);
  TORCH_CHECK_VALUE(device.is_cuda(), "a plan needs a CUDA device, but got ", device);
  bool open = !asked;
  for (size_t i = 0; i < examples.size(); ++i) {
    if (!examples[i].defined() || examples[i].is_meta()) continue;
    if (open || (device == at::kCUDA && examples[i].is_cuda())) device = examples[i].device();
    open = false;
    TORCH_CHECK(examples[i].device() == device, "the plan is for ", device, ", but ",
                kPlanOperandNames[i], " is ", describe(examples[i]));
  }
  return device;
}

void prepare_to_write(const Tensor& tensor) {
  if (!tensor.defined()) return;
  tensor.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
}

class ExplicitPlan : public torch::CustomClassHolder {
 public:
  using Tensors = std::vector<MaybeTensor>;
  using Complex = c10::complex<double>;
  using Summary = std::tuple<std::string, int64_t>;  // the algorithm and its workspace

  ExplicitPlan(const std::string& epilogue, const Tensors& examples,
               const std::vector<std::optional<ScalarType>>& dtypes,
               const std::optional<std::string>& compute, std::optional<int64_t> max_workspace,
               std::optional<at::Device> device, bool fast_accum)
      : layouts_(plan_tensors(examples), parse_epilogue(epilogue),
                 {dtypes.at(0), dtypes.at(1), dtypes.at(2)}),
        device_(device_of(plan_tensors(examples), device)),
        gemm_{.epilogue = parse_epilogue(epilogue).epilogue} {
    TORCH_CHECK_VALUE(max_workspace.value_or(0) >= 0, "max_workspace must be 0 or more, but got ",
                      max_workspace.value_or(0));
    const ComputeType* compute_type = compute ? &parse_compute(*compute) : nullptr;
    gemm_.fast_accum = fast_accum && layouts_[kAScale].defined();
    refusal_ = describe_gemm(layouts_, compute_type, gemm_);
    if (refusal_.empty()) refusal_ = choose(compute_type, max_workspace);
  }

  // Why the plan cannot run, or nothing.
  std::string refusal() { return refusal_; }

  Summary selected() { return summary_of(plan()->algorithm()); }

  std::vector<Summary> candidates(int64_t count) {
    std::vector<Summary> summaries;
    for (const lt::Algorithm& algorithm : algorithms(count))
      summaries.push_back(summary_of(algorithm));
    return summaries;
  }

  void select(int64_t index) {
    const auto all =
        algorithms(index >= 0 && index < kMostCandidates ? index + 1 : kMostCandidates);
    TORCH_CHECK_INDEX(index >= 0 && index < std::ssize(all), "there are ", all.size(),
                      " candidates, but got index ", index);
    plan_ = std::make_shared<lt::Plan>(plan()->problem(), all[index]);
  }

  std::vector<double> autotune(const Tensors& operands, Complex alpha, Complex beta,
                               int64_t count) {
    const Context context(device_, Policy());
    TORCH_CHECK(!lt::cublaslt().is_capturing(context.queue().stream),
                "a plan cannot be timed while a CUDA graph is being captured");
    TORCH_CHECK(!is_fp4(layouts_[kOut].scalar_type()),
                "candidates cannot be compared on an FP4 output; choose one with select");
    PlanTensors tensors = plan_tensors(operands);
    layouts_.check(tensors, device_);
    for (const PlanOperand output : {kOut, kAux, kSums, kAmax}) {
      if (layouts_.is_written(output)) tensors[output].reset();
    }
    if (tensors[kOutBlockScale].defined()) tensors[kOutBlockScale] = blank(context, kOutBlockScale);
    const auto all = algorithms(count);
    const lt::Problem problem = plan()->problem();
    Gemm gemm = bind(context, tensors, alpha, beta);
    if (tensors[kCScale].defined()) gemm.c.owner = blank(context, kOut).copy_(tensors[kC]);
    if (tensors[kOutScale].defined()) gemm.out_multiplier = tensors[kOutScale].reciprocal();
    const auto verdict =
        time_algorithms(context, problem, runs_by_batch(gemm) ? batch_of(gemm, 0) : gemm, all);
    TORCH_CHECK(verdict, "candidates cannot be compared on operands whose result is not finite");
    plan_ = std::make_shared<lt::Plan>(problem, all[verdict->winner]);
    return verdict->microseconds;
  }

  std::tuple<Tensor, MaybeTensor, MaybeTensor, MaybeTensor> run(const Tensors& operands,
                                                                Complex alpha, Complex beta) {
    const auto selected = plan();
    PlanTensors tensors = plan_tensors(operands);
    layouts_.check(tensors, device_);
    const int64_t bytes = workspace_bytes(selected->algorithm());
    const Context context(device_, Policy());
    const c10::DataPtr own_workspace = context.scratch(tensors[kWorkspace].defined() ? 0 : bytes);
    auto* const workspace = static_cast<std::byte*>(
        tensors[kWorkspace].defined() ? checked_workspace(tensors[kWorkspace], bytes)
                                      : own_workspace.get());
    Gemm gemm = bind(context, tensors, alpha, beta);

    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if (tensors[kCScale].defined()) {
      // Before CUDA 13.2 a C scale of zero hangs the GPU (CUB-9627), so the library never sees one.
      at::mul_out(tensors[kOut], tensors[kC].expand_as(tensors[kOut]), tensors[kCScale].view({1}));
      gemm.c.owner = tensors[kOut];
    }
    if (tensors[kOutScale].defined()) {
      gemm.out_multiplier =
          at::from_blob(workspace + bytes - kSlot, {1}, tensors[kOutScale].options());
      at::reciprocal_out(gemm.out_multiplier, tensors[kOutScale].view({1}));
    }
    const bool by_batch = runs_by_batch(gemm);
    for (int64_t i = 0; i < (by_batch ? gemm.out.batch : 1); ++i) {
      launch(context, *selected, by_batch ? batch_of(gemm, i) : gemm, {"plan", route()}, workspace);
    }
    return {tensors[kOut], layouts_.is_written(kAux) ? tensors[kAux] : MaybeTensor(),
            or_nullopt(tensors[kSums]), or_nullopt(tensors[kAmax])};
  }

 private:
  // The library multiplies by an output's scale and we divide, so the workspace ends in a slot for
  // the reciprocal.
  static constexpr int64_t kSlot = 256;

  [[nodiscard]] int64_t workspace_bytes(const lt::Algorithm& algorithm) const {
    const auto bytes = static_cast<int64_t>(algorithm.workspace_bytes);
    return layouts_[kOutScale].defined() ? round_up(bytes, kSlot) + kSlot : bytes;
  }

  [[nodiscard]] Summary summary_of(const lt::Algorithm& algorithm) const {
    return {lt::to_string(algorithm.config), workspace_bytes(algorithm)};
  }

  [[nodiscard]] Route route() const {
    return gemm_.epilogue == lt::Epilogue::kNone ? Route::kPlain : Route::kFused;
  }

  [[nodiscard]] std::shared_ptr<const lt::Plan> plan() const {
    TORCH_CHECK(refusal_.empty(), refusal_);
    return plan_;
  }

  [[nodiscard]] std::vector<lt::Algorithm> algorithms(int64_t count) const {
    TORCH_CHECK_VALUE(count >= 1, "the number of candidates must be 1 or more, but got ", count);
    const Context context(device_, Policy());
    return lt::plan_cache().selector().candidates(plan()->problem(),
                                                  std::min(count, kMostCandidates));
  }

  std::string choose(const ComputeType* compute, std::optional<int64_t> max_workspace) {
    if (!device_.is_cuda()) return c10::str("a plan needs CUDA or meta tensors, but got ", device_);
    if (c10::cuda::device_count() == 0) return "a plan needs a GPU, and there is none";
    const Context context(device_, Policy());
    device_ = context.device();

    lt::Problem problem = problem_of(context, runs_by_batch(gemm_) ? batch_of(gemm_, 0) : gemm_);
    for (lt::Operand* operand :
         {&problem.a, &problem.b, &problem.c, &problem.d, &problem.bias, &problem.aux}) {
      operand->alignment = std::min<int64_t>(operand->alignment, 16);
    }
    problem.tokens = lt::Tokens::kNeither;  // planned for its exact size, with no bucket
    problem.device_scalars = layouts_[kAlpha].defined() ? 1 : 0;
    problem.scalar_type = at::cuda::ScalarTypeToCudaDataType(scalar_dtype(layouts_, compute));
    problem.workspace_limit = max_workspace.value_or(problem.workspace_limit);
    if (layouts_[kOutScale].defined()) {
      if (problem.workspace_limit < kSlot)
        return c10::str("an out_scale needs ", kSlot, " bytes of workspace");
      problem.workspace_limit = problem.workspace_limit / kSlot * kSlot - kSlot;
    }
    if (compute != nullptr) problem.compute = compute->type;
    if (problem.device_scalars != 0) lt::require(kernels::device_zero(&zero_), "device_zero");

    const auto algorithm = lt::plan_cache().selector().choose(problem);
    if (!algorithm) {
      return c10::str("cuBLASLt ", cublasLtGetVersion(), " has no safe algorithm for the ",
                      lt::to_string(problem));
    }
    plan_ = std::make_shared<lt::Plan>(problem, *algorithm);
    return "";
  }

  [[nodiscard]] void* checked_workspace(const Tensor& workspace, size_t needed) const {
    const auto past_boundary = reinterpret_cast<uintptr_t>(workspace.const_data_ptr()) % 256;
    TORCH_CHECK(workspace.device() == device_ && workspace.is_contiguous() &&
                    workspace.nbytes() >= needed && past_boundary == 0,
                "workspace must be ", needed, " contiguous bytes on ", device_,
                " with 256-byte alignment, but got ", describe(workspace), " with strides ",
                workspace.strides(), ", ", past_boundary, " bytes past such a boundary");
    return workspace.mutable_data_ptr();
  }

  [[nodiscard]] Tensor blank(const Context& context, PlanOperand operand) const {
    const Tensor& layout = layouts_[operand];
    return context.empty_strided(layout.sizes(), layout.strides(), layout.scalar_type());
  }

  // The GEMM on these tensors. Missing outputs are allocated and put among them.
  Gemm bind(const Context& context, PlanTensors& tensors, Complex alpha, Complex beta) const {
    TORCH_CHECK_VALUE(layouts_[kA].is_complex() || (alpha.imag() == 0 && beta.imag() == 0),
                      "real operands need real alpha and beta, but got ", alpha, " and ", beta);
    Gemm gemm = gemm_;
    for (const auto& [operand, member] : kMatrices) {
      const Tensor& layout = layouts_[operand];
      Tensor& tensor = tensors[operand];
      if (!layout.defined()) continue;
      if (!tensor.defined()) {
        tensor = blank(context, operand);
      } else if (layouts_.is_written(operand)) {
        prepare_to_write(tensor);
      }
      (gemm.*member).owner = tensor;
    }
    TORCH_CHECK_VALUE(
        alpha != 0.0 || !layouts_[kSums].defined(),
        "a plan that writes sums needs a nonzero alpha: the library may skip its main loop");
    prepare_to_write(tensors[kOutBlockScale]);
    prepare_to_write(tensors[kAmax]);
    if (gemm.amax.defined() && !tensors[kAmax].defined()) tensors[kAmax] = blank(context, kAmax);
    gemm.amax = tensors[kAmax];
    gemm.a_scale.values = tensors[kAScale];
    gemm.b_scale.values = tensors[kBScale];
    gemm.out_block_scale.values = tensors[kOutBlockScale];
    gemm.alpha = alpha;
    gemm.beta = beta;
    if (tensors[kAlpha].defined()) {
      gemm.device_alpha = tensors[kAlpha].const_data_ptr();
      gemm.device_beta = gemm.c ? tensors[kBeta].const_data_ptr() : zero_;
    }
    return gemm;
  }

  PlanLayouts layouts_;
  at::Device device_;
  Gemm gemm_;  // on the layouts
  void* zero_ = nullptr;
  std::string refusal_;
  std::atomic<std::shared_ptr<const lt::Plan>> plan_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  m.class_<ExplicitPlan>("_Plan")
      .def(torch::init<std::string, ExplicitPlan::Tensors, std::vector<std::optional<ScalarType>>,
                       std::optional<std::string>, std::optional<int64_t>,
                       std::optional<at::Device>, bool>())
      .def("refusal", &ExplicitPlan::refusal)
      .def("selected", &ExplicitPlan::selected)
      .def("candidates", &ExplicitPlan::candidates)
      .def("select", &ExplicitPlan::select)
      .def("autotune", &ExplicitPlan::autotune)
      .def("run", &ExplicitPlan::run);
}

}  // namespace ltmatmul::ops
