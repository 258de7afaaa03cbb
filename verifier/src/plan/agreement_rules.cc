#include <fmt/format.h>

#include <algorithm>

#include "plan/declaration_rules.h"
#include "ppc/schemas/model_locations.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/explanations.h"

namespace ppc {
namespace {

std::string MemberName(const Tuple& tuple, int member) {
  return tuple[member].name.empty() ? fmt::format("member {}", member) : Quoted(tuple[member].name);
}

std::string ListMembers(const Tuple& tuple) {
  constexpr int kMostShown = 8;
  std::string text;
  for (int member = 0; member < std::min<int>(std::ssize(tuple), kMostShown); ++member) {
    const TensorType& type = tuple[member];
    text += fmt::format("{}{}{}{}", member > 0 ? ", " : "", type.name,
                        type.name.empty() ? "" : ": ", type.ToString());
  }
  return fmt::format("({}{})", text, std::ssize(tuple) > kMostShown ? ", ..." : "");
}

// "stage 0 sends `h` as f32[4, 4096], but stage 1 receives f32[8, 4096]".
Diagnostic& ReportMember(Code code, const TupleEnd& producer, const TupleEnd& consumer, int member,
                         const Lookup& values, Diagnostics& out) {
  return out
      .Error(code, fmt::format("{} {} {} as {}, but {} {} {}", producer.subject, producer.verb,
                               MemberName(producer.tuple, member),
                               producer.tuple[member].ToString(values), consumer.subject,
                               consumer.verb, consumer.tuple[member].ToString(values)))
      .At(consumer.locate(member))
      .At(producer.locate(member));
}

void ReportArity(const TupleEnd& producer, const TupleEnd& consumer, Diagnostics& out) {
  const bool too_few = producer.tuple.size() < consumer.tuple.size();
  const TupleEnd& longer = too_few ? consumer : producer;
  const TupleEnd& shorter = too_few ? producer : consumer;
  // The odd one out: the first whose name the other end lacks, or else the first past its end.
  const auto unknown = std::ranges::find_if(longer.tuple, [&](const TensorType& type) {
    return std::ranges::count(shorter.tuple, type.name, &TensorType::name) == 0;
  });
  const bool names_tell = std::ranges::all_of(shorter.tuple, [&](const TensorType& type) {
    return std::ranges::count(longer.tuple, type.name, &TensorType::name) == 1;
  });
  const int odd =
      static_cast<int>(names_tell ? unknown - longer.tuple.begin() : std::ssize(shorter.tuple));
  const int shown = std::min<int>(odd, std::ssize(longer.tuple) - 1);
  out.Error(Code::kArityMismatch,
            fmt::format("{} {} {}, but {} {} {}", producer.subject, producer.verb,
                        Count(std::ssize(producer.tuple), "tensor"), consumer.subject,
                        consumer.verb, consumer.tuple.size()))
      .At(longer.locate(shown))
      .Note(fmt::format("{} {} {}", producer.subject, producer.verb, ListMembers(producer.tuple)))
      .Note(fmt::format("{} {} {}", consumer.subject, consumer.verb, ListMembers(consumer.tuple)))
      .With({{"sent", std::ssize(producer.tuple)}, {"received", std::ssize(consumer.tuple)}})
      .Help(fmt::format("add {} to what {} {}, or remove it from what {} {}",
                        MemberName(longer.tuple, shown), shorter.subject, shorter.verb,
                        longer.subject, longer.verb));
}

void ReportGradient(const TupleEnd& producer, const TupleEnd& consumer, int member,
                    Diagnostics& out) {
  const std::string name = MemberName(producer.tuple, member);
  const int64_t expected = std::ssize(GradientMembers(producer.tuple));
  const int64_t returned = std::ssize(GradientMembers(consumer.tuple));
  out.Error(Code::kGradientMismatch,
            producer.tuple[member].requires_grad
                ? fmt::format("{} waits for the gradient of {}, but {} sends none back",
                              producer.subject, name, consumer.subject)
                : fmt::format("{} sends back a gradient for {}, but {} expects none",
                              consumer.subject, name, producer.subject))
      .At(consumer.locate(member))
      .At(producer.locate(member))
      .Note(fmt::format("the gradient tuple has {} at {}, and {} at {}", Count(expected, "member"),
                        producer.subject, returned, consumer.subject))
      .With({{"member", member}})
      .Help("set requires_grad on both ends, or on neither");
}

std::string ShapeHelp(const TensorType& sent, const TensorType& received,
                      const MicrobatchExample& example, const Job& job) {
  const Lookup values = LookupIn(example.values);
  const auto [x, y] =
      std::ranges::mismatch(sent.shape, received.shape, [&](const Expr& left, const Expr& right) {
        return Evaluate(left, values) == Evaluate(right, values);
      });
  const Expr difference = *x - *y;
  const Feed& feed = job.feed(example.phase);
  const bool in_eval = example.phase == Phase::kEval;
  const std::string align =
      x->Names().contains("b") != y->Names().contains("b")
          ? "write `b` for the row count"
          : fmt::format("make dimension {} agree ({} and {})", x - sent.shape.begin(),
                        Quoted(x->ToString()), Quoted(y->ToString()));
  if (difference.Names().contains("b") && example.values.at("b") != feed.micro) {
    return fmt::format("{}, or set {}.last_batch to DROP or PAD", align,
                       in_eval ? "eval_set" : "train_set");
  }
  if (difference.Names().contains("b") && in_eval) {
    return fmt::format("{}, or set batch.eval_micro to {}", align, job.sizes.micro);
  }
  const bool has_symbols =
      std::ranges::any_of(difference.Names(), [](const auto& name) { return name != "b"; });
  return align +
         (has_symbols ? ", or, if the data never has these values, say so with `assume`" : "");
}

// What is left to say about two ends that agree.
void CheckAgreedTuple(const TupleEnd& producer, const TupleEnd& consumer, Diagnostics& out) {
  if (producer.tuple.empty() && consumer.tuple.empty()) {
    out.Error(Code::kBadInput,
              fmt::format("{} {} nothing to {}", producer.subject, producer.verb, consumer.subject))
        .At(producer.locate(0))
        .Help("declare the tensors that pass between the layers, as outputs and as inputs");
  }
  for (int member = 0; member < std::ssize(producer.tuple); ++member) {
    const TensorType& type = producer.tuple[member];
    if (!type.requires_grad || IsFloating(type.dtype)) continue;
    out.Error(Code::kBadInput,
              fmt::format("{} is {}, which cannot carry a gradient",
                          MemberName(producer.tuple, member), DtypeName(type.dtype)))
        .At(producer.locate(member))
        .At(consumer.locate(member))
        .Help("remove requires_grad from both ends");
  }
}

}  // namespace

void AgreementRule::CheckNeighbours(const std::map<int, int>& stage_starts) {
  const std::vector<LayerSpec>& layers = context_.job.layers;
  for (int i = 0; i < std::ssize(layers); ++i) {
    if (i > 0) CheckLayers(i - 1, i, stage_starts);
    if (layers[i].repeat > 1) CheckLayers(i, i, stage_starts);
  }
}

void AgreementRule::CheckLayers(int producer, int consumer,
                                const std::map<int, int>& stage_starts) {
  const LayerSpec& before = context_.job.layers[producer];
  const LayerSpec& after = context_.job.layers[consumer];
  TupleEnd from{before.outputs, "layer " + Quoted(before.name), "returns", [&](int m) {
                  return LocateMember(context_.source, producer, before.name, Side::kOutput, m);
                }};
  TupleEnd to{
      after.inputs, producer == consumer ? "its next copy" : "layer " + Quoted(after.name), "takes",
      [&](int m) { return LocateMember(context_.source, consumer, after.name, Side::kInput, m); }};
  if (const auto start = stage_starts.find(after.first_copy);
      producer != consumer && start != stage_starts.end()) {
    std::tie(from.subject, from.verb) =
        std::pair(fmt::format("stage {}", start->second - 1), "sends");
    std::tie(to.subject, to.verb) = std::pair(fmt::format("stage {}", start->second), "receives");
  }
  const int64_t errors = context_.out.error_count();
  Check(from, to);
  if (context_.out.error_count() == errors) CheckAgreedTuple(from, to, context_.out);
}

void AgreementRule::Check(const TupleEnd& producer, const TupleEnd& consumer) {
  // With a member missing, the later ones are compared with the wrong partners.
  if (producer.tuple.size() != consumer.tuple.size()) {
    return ReportArity(producer, consumer, context_.out);
  }
  for (int member = 0; member < std::ssize(producer.tuple); ++member) {
    const TensorType& sent = producer.tuple[member];
    const TensorType& received = consumer.tuple[member];
    if (sent.dtype != received.dtype) {
      const int64_t sent_bytes = DtypeBytes(sent.dtype);
      const int64_t received_bytes = DtypeBytes(received.dtype);
      ReportMember(Code::kDtypeMismatch, producer, consumer, member, nullptr, context_.out)
          .Note(sent_bytes == received_bytes
                    ? "the widths are equal, so the bits would be misread without any error"
                    : fmt::format("an element has {} at one end and {} at the other, so the "
                                  "transfer would hang or be garbled",
                                  Count(sent_bytes, "byte"), received_bytes))
          .With({{"member", member}})
          .Help(fmt::format("cast {} to {} before it is returned, or take it as {}",
                            MemberName(producer.tuple, member), DtypeName(received.dtype),
                            DtypeName(sent.dtype)));
    }
    CheckShape(producer, consumer, member);
    if (sent.requires_grad != received.requires_grad) {
      ReportGradient(producer, consumer, member, context_.out);
    }
  }
}

void AgreementRule::CheckShape(const TupleEnd& producer, const TupleEnd& consumer, int member) {
  const TensorType& sent = producer.tuple[member];
  const TensorType& received = consumer.tuple[member];
  if (sent.shape.size() != received.shape.size()) {
    ReportMember(Code::kShapeMismatch, producer, consumer, member, nullptr, context_.out)
        .With({{"member", member}})
        .Help(fmt::format("give both the same number of dimensions, not {} and {}",
                          sent.shape.size(), received.shape.size()));
    return;
  }
  std::vector<Expr> differences;
  for (size_t i = 0; i < sent.shape.size(); ++i) {
    if (!sent.shape[i].SameAs(received.shape[i])) {
      differences.push_back(NotEqual(sent.shape[i], received.shape[i]));
    }
  }
  if (differences.empty()) return;
  const Expr fault = AnyOf(differences);
  const auto [answer, is_new] = answers_.try_emplace(fault.ToString());
  if (is_new) {
    answer->second = context_.FindMicrobatch(
        fault, fmt::format("{} and {} are always equal", sent.ToString(), received.ToString()),
        consumer.locate(member));
  }
  if (!answer->second) return;
  const MicrobatchExample& example = *answer->second;
  Diagnostic& error = ReportMember(Code::kShapeMismatch, producer, consumer, member,
                                   LookupIn(example.values), context_.out);
  context_.ShowExample(example, (sent.Bytes() + received.Bytes()).Names(), error);
  error.Help(ShapeHelp(sent, received, example, context_.job));
}

constexpr Explanation about::kArityMismatch = {
    "A layer returns more or fewer tensors than the next one takes",
    "The members of a tuple travel one after the other, with no count. If the receiver expects "
    "one more, it takes it from the next microbatch or waits for ever.",
    R"(outputs { name: "h" dtype: F32 shape: ["b"] }
inputs { name: "h" dtype: F32 shape: ["b"] }
inputs { name: "mask" dtype: BOOL shape: ["b"] })",
    R"(outputs { name: "h" dtype: F32 shape: ["b"] }
outputs { name: "mask" dtype: BOOL shape: ["b"] }
inputs { name: "h" dtype: F32 shape: ["b"] }
inputs { name: "mask" dtype: BOOL shape: ["b"] })"};

constexpr Explanation about::kDtypeMismatch = {
    "A tensor is sent in one dtype and received in another",
    "Only bytes travel. With different widths the transfer hangs or is cut short; with equal "
    "widths, such as f16 and bf16, the values are misread without any error.",
    R"(outputs { name: "mask" dtype: F16 shape: ["b"] }
inputs { name: "mask" dtype: F32 shape: ["b"] })",
    R"(outputs { name: "mask" dtype: F32 shape: ["b"] }
inputs { name: "mask" dtype: F32 shape: ["b"] })"};

constexpr Explanation about::kShapeMismatch = {
    "Two neighbours disagree on a shape for some value of the symbols",
    "Shapes must agree for every row count that the data produces, and every value of each "
    "symbol. The usual cause is a fixed row count, which works until the short microbatch at the "
    "end of an epoch. The witness gives the values, and the first step that meets them. The same "
    "code is given where a size falls outside a layer's `limits`.",
    R"(outputs { name: "h" dtype: F32 shape: ["b", "4096"] }
inputs { name: "h" dtype: F32 shape: ["8", "4096"] })",
    R"(outputs { name: "h" dtype: F32 shape: ["b", "4096"] }
inputs { name: "h" dtype: F32 shape: ["b", "4096"] })"};

constexpr Explanation about::kGradientMismatch = {
    "Two neighbours disagree on which tensors carry a gradient",
    "The gradient tuple holds the members that require a gradient. If the two ends count them "
    "differently, one waits for a gradient that never comes, or takes another tensor's.",
    R"(outputs { name: "h" dtype: F32 shape: ["b"] requires_grad: true }
inputs { name: "h" dtype: F32 shape: ["b"] })",
    R"(outputs { name: "h" dtype: F32 shape: ["b"] requires_grad: true }
inputs { name: "h" dtype: F32 shape: ["b"] requires_grad: true })"};

}  // namespace ppc
