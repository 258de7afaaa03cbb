#include "model/scope.h"

#include <fmt/format.h>

#include <algorithm>

#include "ppc/schemas/limits.h"
#include "ppc/schemas/text.h"
#include "ppc/v1/model.pb.h"

namespace ppc {
namespace {

constexpr std::string_view kBuiltInNames[] = {
    "b",    "world", "pp",         "dp",      "tp",      "cp",      "step",
    "rank", "node",  "local_rank", "pp_rank", "dp_rank", "tp_rank", "cp_rank"};

// A declared symbol may take these names, and then hides them.
bool IsExpertName(const std::string& name) { return name == "ep" || name == "ep_rank"; }

std::optional<int64_t> SizeNamed(const std::string& name, const Job& job) {
  const Sizes& sizes = job.sizes;
  if (name == "ep" && job.FindSymbol(name) == nullptr) return sizes.ep;
  if (name == "world") return sizes.world();
  if (name == "pp") return sizes.pp;
  if (name == "dp") return sizes.dp;
  if (name == "tp") return sizes.tp;
  if (name == "cp") return sizes.cp;
  return std::nullopt;
}

std::string DeclareHelp(const std::string& name, const Job& job) {
  std::vector<std::string> known(std::begin(kBuiltInNames), std::end(kBuiltInNames));
  for (const SymbolSpec& symbol : job.symbols) known.push_back(symbol.name);
  const std::string closest = Closest(name, known);
  return fmt::format("{}declare it: symbols {{ name: \"{}\" min: 1 max: 1024 }}",
                     closest.empty() ? "" : fmt::format("write `{}`, or ", closest),
                     name.substr(0, 80));
}

std::string_view ScopeRule(Scope scope) {
  if (scope == Scope::kSizes) return "ties may use only world, pp, dp, tp, cp and ep";
  if (scope == Scope::kLayers) {
    return "layers and data may use b, the sizes, and BY_STEP and BY_MICROBATCH symbols, since "
           "both ends of a message must read the same value";
  }
  if (scope == Scope::kLayerCollectives) {
    return "a layer's collectives may use b, the sizes, the positions, and BY_STEP and "
           "BY_MICROBATCH symbols";
  }
  return "collectives run once a step, and may use the sizes, the positions, step, and BY_STEP "
         "and BY_RANK symbols";
}

int IndexDepth(const Expr& expr) {
  int depth = 0;
  for (const Expr& operand : expr.operands()) depth = std::max(depth, IndexDepth(operand));
  return depth + (expr.kind() == Expr::Kind::kOnRank ? 1 : 0);
}

// Returns whether this use of a name is sound.
bool CheckName(const Expr& use, const std::string& text, Scope scope, const Job& job,
               const Location& where, Diagnostics& out) {
  const std::string& name = use.name();
  const SymbolSpec* symbol = job.FindSymbol(name);
  const auto report = [&](std::string_view fault, std::string help) {
    const std::string context = text == name ? "" : " in " + Quoted(text);
    out.Error(Code::kBadInput, fmt::format("{}{} {}", Quoted(name), context, fault))
        .At(where)
        .Help(std::move(help));
    return false;
  };
  if (symbol == nullptr && !IsBuiltInName(name) && !IsExpertName(name)) {
    return report("is not declared", DeclareHelp(name, job));
  }
  if (!Allows(scope, name, job)) {
    return report("cannot be used here", std::string(ScopeRule(scope)));
  }
  if (use.kind() == Expr::Kind::kOnRank &&
      (symbol == nullptr || symbol->varies != Varies::kByRank)) {
    return report("cannot take an index", "only a BY_RANK symbol has a value for each rank");
  }
  if (IndexDepth(use) > limits::kIndexDepth) {
    return report(fmt::format("nests indices deeper than the limit of {}", limits::kIndexDepth),
                  "declare a symbol for the inner value");
  }
  return true;
}

}  // namespace

bool IsBuiltInName(const std::string& name) { return std::ranges::count(kBuiltInNames, name) > 0; }

bool Allows(Scope scope, const std::string& name, const Job& job) {
  if (scope == Scope::kAssumptions || SizeNamed(name, job)) return true;
  if (scope == Scope::kSizes) return false;
  const SymbolSpec* symbol = job.FindSymbol(name);
  if (symbol != nullptr && symbol->varies == Varies::kByStep) return true;
  if (scope == Scope::kLayerCollectives)
    return symbol ? symbol->varies != Varies::kByRank : name != "step";
  const bool by_microbatch = symbol ? symbol->varies == Varies::kByMicrobatch : name == "b";
  return by_microbatch == (scope == Scope::kLayers);
}

std::optional<Expr> AnalyzeExpression(const std::string& text, Scope scope, const Job& job,
                                      const Location& where, Diagnostics& out) {
  SyntaxError error;
  const std::optional<Expr> parsed = ParseExpression(text, error);
  if (!parsed) {
    out.Error(Code::kBadInput, fmt::format("cannot read the expression {} at character {}: {}",
                                           Quoted(text), error.offset + 1, error.message))
        .At(where)
        .Help("expressions use integers, names, C's operators, min, max and ceil_div");
    return std::nullopt;
  }
  bool sound = true;
  parsed->ForEach([&](const Expr& part) {
    if (sound && !part.name().empty()) sound = CheckName(part, text, scope, job, where, out);
  });
  if (!sound) return std::nullopt;
  return parsed->Rewrite([&](const Expr& use) {
    if (use.name() == "ep_rank" && job.FindSymbol(use.name()) == nullptr)
      return Expr::Name("dp_rank") % job.sizes.ep;
    const std::optional<int64_t> size = SizeNamed(use.name(), job);
    return size ? Expr(*size) : use;
  });
}

std::optional<TensorType> AnalyzeTensor(const v1::Tensor& tensor, Scope scope, const Job& job,
                                        const Location& where, Diagnostics& out) {
  if (tensor.dtype() == v1::DTYPE_UNSET || !v1::DType_IsValid(tensor.dtype())) {
    out.Error(Code::kBadInput, "the tensor has no known dtype")
        .At(where)
        .Help("set dtype to F32, F16, BF16, F64, I64, I32, U8 or BOOL");
    return std::nullopt;
  }
  if (tensor.shape_size() > limits::kDimensions) {
    out.Error(Code::kBadInput, fmt::format("the tensor has {} dimensions, past the limit of {}",
                                           tensor.shape_size(), limits::kDimensions))
        .At(where)
        .Help("flatten some of them");
    return std::nullopt;
  }
  TensorType type{tensor.name(), static_cast<Dtype>(tensor.dtype()), {}, tensor.requires_grad()};
  for (const std::string& text : tensor.shape()) {
    if (auto size = AnalyzeExpression(text, scope, job, where, out)) type.shape.push_back(*size);
  }
  if (std::ssize(type.shape) != tensor.shape_size()) return std::nullopt;
  return type;
}

std::optional<TensorType> AnalyzeTensor(const v1::Tensor& tensor, const Job& job,
                                        const Location& where, Diagnostics& out) {
  return AnalyzeTensor(tensor, Scope::kLayers, job, where, out);
}

}  // namespace ppc
