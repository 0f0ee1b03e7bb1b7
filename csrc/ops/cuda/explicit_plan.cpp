// The object behind Python's Plan: one cuBLASLt call, outside the plan cache.
#include <ATen/cuda/CUDADataType.h>
#include <c10/cuda/CUDAFunctions.h>
#include <torch/custom_class.h>

#include <atomic>
#include <memory>

#include "lt/error.h"
#include "lt/plan_cache.h"
#include "ops/cuda/algorithm_tuning.h"
#include "ops/cuda/plan_operands.h"

namespace ltmatmul::ops {
namespace {

struct ComputeType {
  std::string_view name;
  cublasComputeType_t type;
  ScalarType inputs;  // of their real part; "fp32" also takes 16-bit inputs
};

constexpr std::array<ComputeType, 7> kComputeTypes{{
    {"fp32", CUBLAS_COMPUTE_32F, at::kFloat},
    {"tf32", CUBLAS_COMPUTE_32F_FAST_TF32, at::kFloat},
    {"fast_fp16", CUBLAS_COMPUTE_32F_FAST_16F, at::kFloat},
    {"fast_bf16", CUBLAS_COMPUTE_32F_FAST_16BF, at::kFloat},
    {"bf16x9", CUBLAS_COMPUTE_32F_EMULATED_16BFX9, at::kFloat},
    {"fp16", CUBLAS_COMPUTE_16F, at::kHalf},
    {"fp64", CUBLAS_COMPUTE_64F, at::kDouble},
}};

const ComputeType& parse_compute(std::string_view name) {
  std::string names;
  for (const ComputeType& compute : kComputeTypes) {
    if (compute.name == name) return compute;
    names.append(compute.name).append(", ");
  }
  C10_THROW_ERROR(ValueError, c10::str("compute must be one of ", names, "but got '", name, "'"));
}

// The GEMM's matrix for each operand.
constexpr std::array<std::pair<PlanOperand, Matrix Gemm::*>, 7> kMatrices{{{kA, &Gemm::a},
                                                                           {kB, &Gemm::b},
                                                                           {kBias, &Gemm::vector},
                                                                           {kAux, &Gemm::aux},
                                                                           {kC, &Gemm::c},
                                                                           {kOut, &Gemm::out},
                                                                           {kSums, &Gemm::vector}}};

constexpr int64_t kMostCandidates = 128;

// The GPU of the real examples, else the one asked for. Its index may be open.
at::Device device_of(const PlanTensors& examples, std::optional<at::Device> device) {
  TORCH_CHECK_VALUE(!device || device->is_cuda(), "a plan needs a CUDA device, but got ", *device);
  for (size_t i = 0; i < examples.size(); ++i) {
    if (!examples[i].defined() || examples[i].is_meta()) continue;
    if (!device || (!device->has_index() && examples[i].is_cuda())) device = examples[i].device();
    TORCH_CHECK(examples[i].device() == *device, "the plan is for ", *device, ", but ",
                kPlanOperandNames[i], " is ", describe(examples[i]));
  }
  return device.value_or(at::kCUDA);
}

class ExplicitPlan : public torch::CustomClassHolder {
 public:
  using Tensors = std::vector<MaybeTensor>;
  using Complex = c10::complex<double>;
  using Summary = std::tuple<std::string, int64_t>;  // the algorithm and its workspace

  ExplicitPlan(const std::string& epilogue, const Tensors& examples,
               const std::vector<std::optional<ScalarType>>& dtypes,
               const std::optional<std::string>& compute, std::optional<int64_t> max_workspace,
               std::optional<at::Device> device)
      : layouts_(plan_tensors(examples), parse_epilogue(epilogue),
                 {dtypes.at(0), dtypes.at(1), dtypes.at(2)}),
        device_(device_of(plan_tensors(examples), device)),
        gemm_{.epilogue = parse_epilogue(epilogue).epilogue} {
    TORCH_CHECK_VALUE(max_workspace.value_or(0) >= 0, "max_workspace must be 0 or more, but got ",
                      *max_workspace);
    const ComputeType* compute_type = compute ? &parse_compute(*compute) : nullptr;
    check_scalars(compute_type);
    refusal_ = describe_gemm(compute_type);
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
    PlanTensors tensors = plan_tensors(operands);
    layouts_.check(tensors, device_);
    for (const PlanOperand output : {kOut, kAux, kSums}) {
      if (layouts_.is_written(output)) tensors[output].reset();
    }
    const auto all = algorithms(count);
    const lt::Problem problem = plan()->problem();
    const auto verdict =
        time_algorithms(context, problem, bind(context, tensors, alpha, beta), all);
    TORCH_CHECK(verdict, "candidates cannot be compared on operands whose result is not finite");
    plan_ = std::make_shared<lt::Plan>(problem, all[verdict->winner]);
    return verdict->microseconds;
  }

  std::tuple<Tensor, MaybeTensor, MaybeTensor> run(const Tensors& operands, Complex alpha,
                                                   Complex beta) {
    const auto selected = plan();
    PlanTensors tensors = plan_tensors(operands);
    layouts_.check(tensors, device_);
    void* const workspace = checked_workspace(tensors[kWorkspace], *selected);
    const Context context(device_, Policy());
    launch(context, *selected, bind(context, tensors, alpha, beta), {"plan", route()}, workspace);
    return {tensors[kOut], layouts_.is_written(kAux) ? tensors[kAux] : MaybeTensor(),
            or_nullopt(tensors[kSums])};
  }

 private:
  static Summary summary_of(const lt::Algorithm& algorithm) {
    return {lt::to_string(algorithm.config), algorithm.workspace_bytes};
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

  [[nodiscard]] ScalarType scalar_dtype(const ComputeType* compute) const {
    const ScalarType dtype = layouts_[kA].scalar_type();
    const bool in_half = compute != nullptr && compute->type == CUBLAS_COMPUTE_16F;
    return is_16_bit(dtype) && !in_half ? at::kFloat : dtype;
  }

  void check_scalars(const ComputeType* compute) const {
    for (const PlanOperand operand : {kAlpha, kBeta}) {
      const Tensor& scalar = layouts_[operand];
      TORCH_CHECK(!scalar.defined() || (scalar.numel() == 1 && !scalar.is_conj() &&
                                        scalar.scalar_type() == scalar_dtype(compute)),
                  kPlanOperandNames[operand], " must be a number or one ",
                  name_of(scalar_dtype(compute)), " element, but got ",
                  name_of(scalar.scalar_type()), " ", scalar.sizes());
    }
    TORCH_CHECK(!layouts_[kC].defined() || layouts_[kAlpha].defined() == layouts_[kBeta].defined(),
                "alpha and beta must both be numbers or both be tensors, but only ",
                layouts_[kAlpha].defined() ? "alpha" : "beta", " is a tensor");
  }

  // Fills gemm_, or says what cuBLASLt's descriptors cannot express.
  std::string describe_gemm(const ComputeType* compute) {
    const ScalarType dtype = layouts_[kA].scalar_type();
    if (compute != nullptr && compute->inputs != c10::toRealValueType(dtype) &&
        !(compute->type == CUBLAS_COMPUTE_32F && is_16_bit(dtype))) {
      return c10::str("compute type ", compute->name, " does not take ", name_of(dtype), " inputs");
    }
    const at::IntArrayRef sizes = layouts_[kOut].sizes();
    for (const auto& [operand, member] : kMatrices) {
      const Tensor& layout = layouts_[operand];
      if (!layout.defined()) continue;
      const bool factor = operand == kA || operand == kB;
      Tensor shaped = member == &Gemm::vector ? layout.unsqueeze(-2) : layout;
      if (operand == kC) shaped = layout.expand(sizes);
      const auto matrix = view_batch(shaped, sizes.slice(0, sizes.size() - 2),
                                     factor ? Order::kAny : Order::kRowMajor);
      const bool read_in_vectors = member == &Gemm::vector || operand == kAux;
      if (!matrix || layout.numel() == 0 || (layout.is_conj() && !matrix->column_major) ||
          (read_in_vectors && layouts_.alignment(operand) < 16) ||
          (operand == kAux && matrix->ld % (layout.scalar_type() == at::kByte ? 16 : 8) != 0)) {
        return c10::str("cuBLASLt cannot take ", kPlanOperandNames[operand],
                        " as it is: ", layout.is_conj() ? "conjugated, " : "", "sizes ",
                        layout.sizes(), ", strides ", layout.strides(), ", ",
                        layouts_.alignment(operand), "-byte alignment");
      }
      gemm_.*member = *matrix;
    }
    return "";
  }

  std::string choose(const ComputeType* compute, std::optional<int64_t> max_workspace) {
    if (!device_.is_cuda()) return c10::str("a plan needs CUDA or meta tensors, but got ", device_);
    if (c10::cuda::device_count() == 0) return "a plan needs a GPU, and there is none";
    const Context context(device_, Policy());
    device_ = context.device();

    lt::Problem problem = problem_of(context, gemm_);
    for (lt::Operand* operand :
         {&problem.a, &problem.b, &problem.c, &problem.d, &problem.bias, &problem.aux}) {
      operand->alignment = std::min<int64_t>(operand->alignment, 16);
    }
    problem.tokens = lt::Tokens::kNeither;  // planned for its exact size, with no bucket
    problem.device_scalars = layouts_[kAlpha].defined() ? 1 : 0;
    problem.scalar_type = at::cuda::ScalarTypeToCudaDataType(scalar_dtype(compute));
    problem.workspace_limit = max_workspace.value_or(problem.workspace_limit);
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

  [[nodiscard]] void* checked_workspace(const Tensor& workspace, const lt::Plan& selected) const {
    if (!workspace.defined()) return nullptr;
    const size_t needed = selected.algorithm().workspace_bytes;
    const auto past_boundary = reinterpret_cast<uintptr_t>(workspace.const_data_ptr()) % 256;
    TORCH_CHECK(workspace.device() == device_ && workspace.is_contiguous() &&
                    workspace.nbytes() >= needed && past_boundary == 0,
                "workspace must be ", needed, " contiguous bytes on ", device_,
                " with 256-byte alignment, but got ", describe(workspace), " with strides ",
                workspace.strides(), ", ", past_boundary, " bytes past such a boundary");
    return workspace.mutable_data_ptr();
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
        const auto elements = static_cast<int64_t>(layout.storage().nbytes() / layout.itemsize());
        tensor = context.empty({elements}, layout.scalar_type());
        tensor.unsafeGetTensorImpl()->set_sizes_and_strides(layout.sizes(), layout.strides());
      } else if (layouts_.is_written(operand)) {
        tensor.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
        if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
      }
      (gemm.*member).owner = tensor;
    }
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
                       std::optional<at::Device>>())
      .def("refusal", &ExplicitPlan::refusal)
      .def("selected", &ExplicitPlan::selected)
      .def("candidates", &ExplicitPlan::candidates)
      .def("select", &ExplicitPlan::select)
      .def("autotune", &ExplicitPlan::autotune)
      .def("run", &ExplicitPlan::run);
}

}  // namespace ltmatmul::ops
