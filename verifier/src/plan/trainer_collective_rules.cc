// Each check asks for two ranks of one group, at one step, that disagree. All ranks issue the
// collectives in the listed order, so agreement on each of them is agreement on the sequence.
#include <fmt/format.h>

#include <algorithm>

#include "plan/declaration_rules.h"
#include "ppc/schemas/limits.h"
#include "ppc/schemas/model_locations.h"
#include "ppc/schemas/text.h"
#include "ppc/verifier/explanations.h"
#include "solver/rank_query.h"

namespace ppc {
namespace {

int64_t LastStep(const Job& job, Phase phase) {
  return phase == Phase::kEval && job.eval->samples > 0 ? job.eval->Steps(0) : limits::kSteps;
}

class CollectiveCheck {
 public:
  CollectiveCheck(const ProofContext& context, int index)
      : context_(context),
        job_(context.job),
        spec_(job_.collectives[index]),
        where_(LocateCollective(context.source, index, spec_.name)),
        title_(spec_.Title()),
        ranks_(job_, LastStep(job_, spec_.phase)),
        first_(ranks_.AnyRank()),
        second_(ranks_.AnyPeer(first_, spec_.group)) {
    DeclareStepCounts();
    for (const Expr& expr : spec_.Expressions()) {
      ranks_.On(expr, first_);
      ranks_.On(expr, second_);
    }
    ranks_.AssumeOnAllMentioned();
  }

  void Run() {
    const int64_t errors = context_.out.error_count();
    if (!CheckValues() || context_.out.error_count() > errors) return;
    CheckParticipation();
    if (spec_.root) CheckRoot();
    if (spec_.tensor) CheckShape();
    if (uneven_steps_) CheckReadsReachable();
  }

 private:
  // In evaluation with exact shares, the first `longer_` replicas take one step more.
  void DeclareStepCounts() {
    if (spec_.phase != Phase::kEval || job_.eval->AllReplicasTake(limits::kSteps)) return;
    const Feed& feed = *job_.eval;
    uneven_steps_ = true;
    const bool known = feed.samples > 0;
    fewest_steps_ =
        known ? feed.Steps(feed.replicas - 1) : ranks_.NewVariable("steps", {0, limits::kSteps});
    longer_ =
        known ? feed.samples % feed.replicas : ranks_.NewVariable("longer", {1, feed.replicas - 1});
  }

  Expr Steps(const SymbolicRank& rank) const { return fewest_steps_ + Less(rank.dp_rank, longer_); }
  Expr Running(const SymbolicRank& rank) const {
    return uneven_steps_ ? LessEqual(Expr::Name("step"), Steps(rank)) : 1;
  }
  Expr Enters(const SymbolicRank& rank) { return And(Running(rank), ranks_.On(spec_.when, rank)); }
  Expr BothEnter() { return And(Enters(first_), Enters(second_)); }

  bool Find(const Expr& fault, const std::string& claim) {
    const auto found = context_.Find(ranks_.With(fault), claim, where_);
    if (!found) return false;
    example_ = *found;
    rank_values_ = ranks_.RankValuesOf(example_);
    return true;
  }

  int64_t ValueOf(const Expr& expr) const { return *Evaluate(expr, LookupIn(example_)); }
  Lookup On(const SymbolicRank& rank) const {
    return ranks_.LookupOn(ValueOf(rank.rank), example_, rank_values_);
  }

  // "rank 8 (node 1, local_rank 0)": with the positions that `shown` depends on.
  std::string Name(const SymbolicRank& rank, const Expr& shown) const {
    const int64_t number = ValueOf(rank.rank);
    std::set<std::string> names = shown.Names();
    if (names.contains("local_rank")) names.insert("node");
    std::string positions;
    for (const std::string name :
         {"node", "local_rank", "pp_rank", "dp_rank", "cp_rank", "tp_rank"}) {
      if (!names.contains(name)) continue;
      positions += fmt::format("{}{} {}", positions.empty() ? "" : ", ", name,
                               *job_.sizes.PositionValue(name, number));
    }
    return fmt::format("rank {}{}", number, positions.empty() ? "" : " (" + positions + ")");
  }

  // Reports a fault, with the values that `shown` reads on the ranks involved.
  Diagnostic& Report(Code code, std::string message, const Expr& shown, bool both_ranks) {
    Witness values;
    const auto record = [&](const SymbolicRank& rank) {
      Evaluate(shown, [&](const std::string& name, std::optional<int64_t> index) {
        const std::optional<int64_t> value = On(rank)(name, index);
        const SymbolSpec* symbol = job_.FindSymbol(name);
        const bool by_rank = symbol != nullptr && symbol->varies == Varies::kByRank;
        const std::string key =
            by_rank ? fmt::format("{}[{}]", name, index.value_or(ValueOf(rank.rank))) : name;
        if (value && symbol && std::ranges::count(values, key, &Witness::value_type::first) == 0) {
          values.emplace_back(key, *value);
        }
        return value;
      });
    };
    record(first_);
    if (both_ranks) record(second_);
    const std::string when = values.empty() ? "" : ", when " + ListValues(values);
    values.emplace_back("step", example_.at("step"));
    values.emplace_back("rank", ValueOf(first_.rank));
    if (both_ranks) values.emplace_back("other_rank", ValueOf(second_.rank));
    return context_.out.Error(code, std::move(message))
        .At(where_)
        .Note(fmt::format("at {} step {}{}",
                          spec_.phase == Phase::kEval ? "evaluation" : "training",
                          example_.at("step"), when))
        .With(std::move(values));
  }

  bool CheckValue(const Expr& expr, const Expr& reached, bool is_size) {
    const Expr value = ranks_.On(expr, first_);
    const std::string text = Quoted(expr.ToString());
    if (!Find(And(reached, Or(Not(Defined(value)), is_size ? Less(value, 0) : 0)),
              text + " always has a usable value")) {
      return true;
    }
    const std::optional<int64_t> number = Evaluate(expr, On(first_));
    const std::string fault = number ? fmt::format("is a negative size, {},", *number)
                                     : WhyUndefined(expr, On(first_)) + ",";
    Report(Code::kBadInput, fmt::format("{} {} on {}", text, fault, Name(first_, expr)), expr,
           false)
        .Help("correct the expression, narrow the range of its symbols, or add an `assume`");
    return false;
  }

  bool CheckValues() {
    if (!CheckValue(spec_.when, Running(first_), false)) return false;
    bool usable = !spec_.root || CheckValue(*spec_.root, Enters(first_), false);
    if (!spec_.tensor) return usable;
    for (const Expr& size : spec_.tensor->shape) usable &= CheckValue(size, Enters(first_), true);
    return usable && CheckValue(spec_.tensor->Bytes(), Enters(first_), false);
  }

  void CheckParticipation() {
    if (!Find(And(Enters(first_), Not(Enters(second_))), "all members enter " + title_)) return;
    if (ValueOf(Running(second_)) == 0) return ReportUnevenSteps();
    Report(
        Code::kCollectiveMismatch,
        fmt::format("{} enters {}, but {} of the same {} group skips it", Name(first_, spec_.when),
                    title_, Name(second_, spec_.when), GroupName(spec_.group)),
        spec_.when, true)
        .Help(
            "make `when` the same on all members: agree on a BY_RANK flag first and declare it "
            "BY_STEP, or use a "
            "group whose members all take part");
  }

  void ReportUnevenSteps() {
    const Expr replica = Expr::Name("dp_rank");
    const Feed& feed = *job_.eval;
    const auto describe = [&](const SymbolicRank& rank) {
      return fmt::format("replica {} has {} in {}", ValueOf(rank.dp_rank),
                         Count(feed.Share(ValueOf(rank.dp_rank)), "sample"),
                         Count(ValueOf(Steps(rank)), "step"));
    };
    Report(Code::kCollectiveMismatch,
           fmt::format("{} enters {}, but {} has already finished its evaluation",
                       Name(first_, replica), title_, Name(second_, replica)),
           spec_.when, true)
        .Note(feed.samples > 0 ? fmt::format("{}, and {}", describe(first_), describe(second_))
                               : "with EXACT sharding and no sample count, one replica can have a "
                                 "step more than another")
        .Help("set eval_set.sharding to PADDED, or reduce once after the pass");
  }

  void CheckRoot() {
    const Expr& root = *spec_.root;
    const Expr named = ranks_.On(root, first_);
    const Expr is_member = ranks_.HasMember(first_, spec_.group, named);
    if (Find(And(Enters(first_), Not(is_member)), "the root of " + title_ + " is in its group")) {
      Report(Code::kCollectiveMismatch,
             fmt::format("{} takes rank {} as the root of {}, but that rank is not in its {} group",
                         Name(first_, root), ValueOf(named), title_, GroupName(spec_.group)),
             root, false)
          .Help(fmt::format("the root is a global rank; the first member of each group is `{}`",
                            FirstMember()));
    } else if (const Expr other = ranks_.On(root, second_);
               Find(And(BothEnter(), NotEqual(named, other)),
                    "all members agree on the root of " + title_)) {
      Report(Code::kCollectiveMismatch,
             fmt::format("{} takes rank {} as the root of {}, but {} takes rank {}",
                         Name(first_, root), ValueOf(named), title_, Name(second_, root),
                         ValueOf(other)),
             root, true)
          .Help(fmt::format("give all members one root; the first member of each group is `{}`",
                            FirstMember()));
    }
  }

  std::string_view FirstMember() const {
    constexpr std::string_view kFormulas[] = {"0",
                                              "rank - dp_rank * cp * tp",
                                              "rank - tp_rank",
                                              "rank - pp_rank * dp * cp * tp",
                                              "rank - cp_rank * tp",
                                              "rank - ep_rank * cp * tp"};
    return kFormulas[static_cast<int>(spec_.group)];
  }

  void CheckShape() {
    std::vector<Expr> differences;
    for (const Expr& size : spec_.tensor->shape) {
      const Expr mine = ranks_.On(size, first_);
      const Expr theirs = ranks_.On(size, second_);
      if (!mine.SameAs(theirs)) differences.push_back(NotEqual(mine, theirs));
    }
    if (!Find(And(AnyOf(differences), BothEnter()), "all members pass one shape to " + title_)) {
      return;
    }
    const Expr sizes = SumOf(spec_.tensor->shape);
    Report(Code::kCollectiveMismatch,
           fmt::format("{} passes {} to {}, but {} passes {}", Name(first_, sizes),
                       spec_.tensor->ToString(On(first_)), title_, Name(second_, sizes),
                       spec_.tensor->ToString(On(second_))),
           sizes, true)
        .Help(sizes.Names().contains("local_rank")
                  ? "`local_rank` starts again from 0 on each node: write `rank` where one rank of "
                    "the world is meant"
                  : "give all members one shape: pad to a common size, or use the root's value, as "
                    "in `n[0]`");
  }

  // A replica that has finished shares no more symbols, so `n[e]` must not reach into one.
  void CheckReadsReachable() {
    const Expr replicas_part = job_.eval->samples > 0 ? Less(fewest_steps_, Expr::Name("step")) : 1;
    const auto at_home = [&](const Expr& expr) {
      const Expr replica = Expr::Name("dp_rank");
      return Defined(ranks_.On(expr.Rewrite([&](const Expr& use) {
        if (use.operands().empty()) return use;
        return Select(Equal(ranks_.RankNumbered(use.operands()[0]).dp_rank, replica), use,
                      Expr(1) / 0);
      }),
                               first_));
    };
    std::vector<Expr> readable;
    for (const Expr& expr : spec_.Expressions()) readable.push_back(at_home(expr));
    const Expr fault =
        Or(Not(at_home(spec_.when)), And(ranks_.On(spec_.when, first_), Not(AllOf(readable))));
    if (!Find(And(And(Running(first_), replicas_part), fault),
              title_ + " reads only values that are there")) {
      return;
    }
    Report(
        Code::kCollectiveMismatch,
        fmt::format(
            "for {}, {} reads a symbol of another replica, which may have finished its evaluation",
            title_, Name(first_, Expr::Name("dp_rank"))),
        SumOf(spec_.Expressions()), false)
        .Help("set eval_set.sharding to PADDED, or read the symbol on a rank of the same replica");
  }

  const ProofContext& context_;
  const Job& job_;
  const CollectiveSpec& spec_;
  Location where_;
  std::string title_;
  RankQuery ranks_;
  SymbolicRank first_;
  SymbolicRank second_;
  bool uneven_steps_ = false;
  Expr fewest_steps_;
  Expr longer_;
  Values example_;  // of the last fault found
  RankQuery::RankValues rank_values_;
};

}  // namespace

void CheckTrainerCollectives(const ProofContext& context) {
  for (int i = 0; i < std::ssize(context.job.collectives); ++i) {
    if (LastStep(context.job, context.job.collectives[i].phase) > 0) {
      CollectiveCheck(context, i).Run();
    }
  }
}

constexpr Explanation about::kCollectiveMismatch = {
    "The members of a group do not enter a collective alike",
    "All members must enter each collective, the trainer's or a layer's, equally often, in one "
    "order, with one root, dtype and "
    "shape. Typical causes are a condition that differs by rank, replicas with different numbers "
    "of evaluation steps, and local_rank where rank is meant, which works on one node and hangs "
    "on two.",
    R"(cluster { nodes: 2 devices_per_node: 8 }
symbols { name: "n" min: 1 max: 100 varies: BY_RANK }
collectives { kind: BROADCAST root: "0" tensor { dtype: I64 shape: "local_rank == 0 ? n : n[0]" } })",
    R"(cluster { nodes: 2 devices_per_node: 8 }
symbols { name: "n" min: 1 max: 100 varies: BY_RANK }
collectives { kind: BROADCAST root: "0" tensor { dtype: I64 shape: "rank == 0 ? n : n[0]" } })"};

}  // namespace ppc
