// All replicas follow one list of operations, so peers run a layer's pass together. What is left to
// prove is that they make the same calls in it. Each check asks the solver for two peers, and a
// microbatch on each, that disagree. The matcher then says how, from the calls that those two make.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/matching.h"
#include "plan/plan_rules.h"
#include "ppc/schemas/model_locations.h"
#include "ppc/schemas/text.h"
#include "solver/rank_query.h"

namespace ppc {
namespace {

constexpr std::string_view kPassNames[] = {"forward", "input gradient", "weight gradient"};

// Whether two declarations can be one call, if their sizes and roots are equal.
bool CanMeet(const CollectiveSpec& x, const CollectiveSpec& y) {
  const bool unnamed = x.name.starts_with('#') || y.name.starts_with('#');
  if (x.kind != y.kind || (!unnamed && x.name != y.name)) return false;
  return !x.tensor ||
         (x.tensor->dtype == y.tensor->dtype && x.tensor->shape.size() == y.tensor->shape.size());
}

// The rows of an all-to-all are only a bound, so they may differ.
std::vector<Expr> SharedNumbers(const CollectiveSpec& spec) {
  std::vector<Expr> numbers = spec.tensor ? spec.tensor->shape : std::vector<Expr>();
  if (spec.kind == CollectiveKind::kAllToAll) numbers.erase(numbers.begin());
  if (spec.root) numbers.push_back(*spec.root);
  return numbers;
}

// The calls of one layer in one group, in one phase.
class PeerCheck {
 public:
  using Calls = std::vector<int>;  // into the layer's collectives

  PeerCheck(const ProofContext& context, int layer, const std::vector<int>& holders, Group group,
            Phase phase)
      : context_(context),
        job_(context.job),
        feed_(job_.feed(phase)),
        index_(layer),
        layer_(job_.layers[layer]),
        group_(group),
        phase_(phase),
        ranks_(job_, 1) {
    peers_[0].rank = ranks_.AnyRank();
    peers_[1].rank = ranks_.AnyPeer(peers_[0].rank, group);
    std::vector<Expr> held;
    held.reserve(holders.size());
    for (const int rank : holders) held.push_back(Equal(peers_[0].rank.pp_rank, rank));
    if (std::ssize(holders) < job_.sizes.pp) given_.push_back(AnyOf(held));
    DeclareMicrobatches();
  }

  bool MayEnter(int call) {
    const Expr when = On(layer_.collectives[call].when, peers_[0]);
    return Find(Or(Not(Defined(when)), NotEqual(when, 0)), "no rank makes " + Title(call), call);
  }

  // These three return whether there is no fault.
  bool CheckValues(int call) {
    const CollectiveSpec& spec = layer_.collectives[call];
    if (!CheckValue(call, spec.when, 1, false)) return false;
    if (spec.root)
      return CheckValue(call, *spec.root, spec.when, false) && CheckRoot(call) && CheckSizes(call);
    return CheckSizes(call) && (spec.kind != CollectiveKind::kReduceScatter || CheckParts(call));
  }

  bool CheckReplicasKeepPace(const Calls& calls) {
    const bool same_count =
        feed_.SharesAreEqual() ||
        (feed_.samples > 0 && feed_.Microbatches(0) == feed_.Microbatches(feed_.replicas - 1));
    if (same_count || job_.sizes.ReplicasAlong(AxesOf(group_)) == 1) return true;
    // Only ppc's own executor runs fillers, and another model may describe another trainer's job.
    if (job_.is_captured && job_.AllowsFillers(phase_)) return true;
    const std::string dataset = phase_ == Phase::kTrain ? "train_set" : "eval_set";
    const auto count = [&](int64_t replica) {
      return Count(feed_.Microbatches(replica), "microbatch", "microbatches");
    };
    context_.out
        .Error(Code::kCollectiveMismatch,
               fmt::format("only some replicas reach {} in their last microbatch", Title(calls[0])))
        .At(Locate(calls[0]))
        .Note(feed_.samples > 0
                  ? fmt::format("of {}, replica 0 has {}, and replica {} has {}", dataset, count(0),
                                feed_.replicas - 1, count(feed_.replicas - 1))
                  : fmt::format("{} has EXACT sharding and no sample count, so one replica can "
                                "have a microbatch more than another",
                                dataset))
        .Help(fmt::format("set {}.sharding to PADDED", dataset));
    return false;
  }

  bool CheckAgreement(const Calls& calls) {
    const int64_t errors = context_.out.error_count();
    if (Find(Disagreement(calls), "all peers enter " + Title(calls[0]) + " alike", calls[0]))
      ReportThroughMatcher(calls);
    return context_.out.error_count() == errors;
  }

  // If each run of calls in one group meets only itself, all ranks pass the groups in one order.
  bool CheckRun(const Calls& run) {
    const int64_t errors = context_.out.error_count();
    if (Find(Disagreement(run), "all peers enter " + Title(run[0]) + " alike", run[0])) {
      context_.out
          .Error(Code::kUndecided,
                 fmt::format("{} may meet a call that is listed beyond one in another group, so "
                             "ranks may take their groups in different orders",
                             Title(run[0])))
          .At(Locate(run[0]))
          .Note(ExampleText(run))
          .Help("list the alternatives for one call next to each other");
    }
    return context_.out.error_count() == errors;
  }

 private:
  struct Peer {
    SymbolicRank rank;
    std::map<std::string, Expr> microbatch;  // `b` and the BY_MICROBATCH symbols
  };

  Location Locate(int call) const {
    return LocateInLayer(context_.source, index_, layer_.name, "collectives", call);
  }

  std::string Title(int call) const {
    const CollectiveSpec& spec = layer_.collectives[call];
    return fmt::format("{} in the {} of layer {}", spec.Title(),
                       kPassNames[static_cast<int>(spec.pass)], Quoted(layer_.name));
  }

  // Within a replica the two are one microbatch. Equal shares have equal rows at each point.
  void DeclareMicrobatches() {
    std::map<std::string, Interval> ranges = {{"b", {1, feed_.micro}}};
    for (const SymbolSpec& symbol : job_.symbols) {
      if (symbol.varies == Varies::kByMicrobatch) ranges[symbol.name] = symbol.range;
    }
    const bool spans_replicas = job_.sizes.ReplicasAlong(AxesOf(group_)) > 1;
    for (const auto& [name, range] : ranges) {
      const Expr first = peers_[0].microbatch[name] = ranks_.NewVariable(name, range);
      const bool shared = !spans_replicas || (name == "b" && feed_.SharesAreEqual());
      const Expr second = peers_[1].microbatch[name] =
          shared ? first : ranks_.NewVariable(name, range);
      if (!shared)
        given_.push_back(
            Or(NotEqual(peers_[0].rank.dp_rank, peers_[1].rank.dp_rank), Equal(first, second)));
    }
    std::vector<Expr> rows;
    for (const Interval range : feed_.Rows())
      rows.push_back(
          And(LessEqual(range.min, Expr::Name("b")), LessEqual(Expr::Name("b"), range.max)));
    for (const Peer& peer : peers_) {
      given_.push_back(On(AnyOf(rows), peer));
      for (const Assumption& assumption : job_.assumptions) {
        if (assumption.for_layers) given_.push_back(On(assumption.condition, peer));
      }
    }
  }

  Expr On(const Expr& expr, const Peer& peer) {
    return ranks_.On(expr.Rewrite([&](const Expr& use) {
      const auto own = peer.microbatch.find(use.name());
      return own == peer.microbatch.end() ? use : own->second;
    }),
                     peer.rank);
  }

  Expr Enters(int call, const Peer& peer) {
    return NotEqual(On(layer_.collectives[call].when, peer), 0);
  }

  bool Find(const Expr& fault, const std::string& claim, int call) {
    if (fault.SameAs(0)) return false;
    const std::optional<Values> found =
        context_.Find(ranks_.With(And(AllOf(given_), fault)), claim, Locate(call));
    if (found) example_ = *found;
    return found.has_value();
  }

  int64_t RankOf(const Peer& peer) const { return *Evaluate(peer.rank.rank, LookupIn(example_)); }
  Lookup ValuesOn(const Peer& peer) {
    return [this, &peer](const std::string& name, std::optional<int64_t>) {
      return Evaluate(On(Expr::Name(name), peer), LookupIn(example_));
    };
  }

  // "on rank 0, b = 4 and tp_rank = 0; on rank 1, ...": the values that the calls depend on.
  std::string ExampleText(const Calls& calls, size_t peers = 2) {
    std::set<std::string> names;
    for (const int call : calls) names.merge(AllOf(layer_.collectives[call].Expressions()).Names());
    std::vector<std::string> parts;
    for (const Peer& peer : std::span(peers_).first(names.empty() ? 0 : peers)) {
      Witness values;
      for (const std::string& name : names)
        values.emplace_back(name, *ValuesOn(peer)(name, std::nullopt));
      parts.push_back(fmt::format("rank {} has {}", RankOf(peer), ListValues(values)));
    }
    if (parts.empty()) return "";
    return fmt::format("{}when {}", phase_ == Phase::kEval ? "in evaluation, " : "",
                       fmt::join(parts, "; "));
  }

  bool CheckValue(int call, const Expr& expr, const Expr& reached, bool is_size) {
    const int64_t errors = context_.out.error_count();
    const Expr value = On(expr, peers_[0]);
    const std::string text = Quoted(expr.ToString());
    // No tensor has a size that overflows.
    const Expr lacking = is_size ? On(LacksValue(job_, expr), peers_[0]) : Not(Defined(value));
    if (Find(And(On(reached, peers_[0]), Or(lacking, is_size ? Less(value, 0) : 0)),
             text + " always has a usable value", call)) {
      const std::optional<int64_t> number = Evaluate(expr, ValuesOn(peers_[0]));
      context_.out
          .Error(Code::kBadInput,
                 fmt::format("{} {}", text,
                             number ? fmt::format("is a negative size: {}", *number)
                                    : WhyUndefined(expr, ValuesOn(peers_[0]))))
          .At(Locate(call))
          .Note(ExampleText({call}, 1))
          .Help("correct the expression, narrow the range of its symbols, or add an `assume`");
    }
    return context_.out.error_count() == errors;
  }

  bool CheckSizes(int call) {
    const CollectiveSpec& spec = layer_.collectives[call];
    const auto is_usable = [&](const Expr& size) {
      return CheckValue(call, size, spec.when, true);
    };
    return !spec.tensor ||
           (std::ranges::all_of(spec.tensor->shape, is_usable) && is_usable(spec.tensor->Bytes()));
  }

  // NCCL and Gloo scatter only equal parts.
  bool CheckParts(int call) {
    const std::vector<Expr>& shape = layer_.collectives[call].tensor->shape;
    const Expr rows = shape.empty() ? 1 : shape[0];
    const int64_t members = std::ssize(job_.sizes.RanksAlong(AxesOf(group_), 0));
    if (!Find(And(Enters(call, peers_[0]), NotEqual(On(rows, peers_[0]) % members, 0)),
              Title(call) + " has equal parts", call)) {
      return true;
    }
    context_.out
        .Error(Code::kShapeMismatch,
               fmt::format("{} cannot cut a first size of {} into {} equal parts", Title(call),
                           *Evaluate(rows, ValuesOn(peers_[0])), members))
        .At(Locate(call))
        .Note(ExampleText({call}, 1))
        .Help("list the size that is cut first, and pad it, or `assume` that it divides evenly");
    return false;
  }

  bool CheckRoot(int call) {
    const Expr& root = *layer_.collectives[call].root;
    const Expr is_member = ranks_.HasMember(peers_[0].rank, group_, On(root, peers_[0]));
    if (!Find(And(Enters(call, peers_[0]), Not(is_member)),
              "the root of " + Title(call) + " is in its group", call))
      return true;
    context_.out
        .Error(Code::kCollectiveMismatch,
               fmt::format(
                   "rank {} takes rank {} as the root of {}, but that rank is not in its {} group",
                   RankOf(peers_[0]), *Evaluate(root, ValuesOn(peers_[0])), Title(call),
                   GroupName(group_)))
        .At(Locate(call))
        .With({{"rank", RankOf(peers_[0])}})
        .Help(
            "the root is a global rank, such as `rank - tp_rank` for the first of a TENSOR group");
    return false;
  }

  Expr Differ(int first, int second) {
    const CollectiveSpec& x = layer_.collectives[first];
    const CollectiveSpec& y = layer_.collectives[second];
    if (!CanMeet(x, y)) return 1;
    const std::vector<Expr> of_x = SharedNumbers(x);
    const std::vector<Expr> of_y = SharedNumbers(y);
    std::vector<Expr> differences;
    for (size_t i = 0; i < of_x.size(); ++i) {
      const Expr mine = On(of_x[i], peers_[0]);
      const Expr theirs = On(of_y[i], peers_[1]);
      if (!mine.SameAs(theirs)) differences.push_back(NotEqual(mine, theirs));
    }
    return AnyOf(differences);
  }

  // The peers make different numbers of calls, or the k-th call of one is not that of the other.
  Expr Disagreement(const Calls& calls) {
    std::vector<Expr> enters[2];
    for (const int call : calls) {
      for (const int peer : {0, 1}) enters[peer].push_back(Enters(call, peers_[peer]));
    }
    const bool in_step = std::ranges::equal(enters[0], enters[1], &Expr::SameAs);
    const auto made = [&](int peer, size_t before) {
      return SumOf(std::span(enters[peer]).first(before));
    };
    std::vector<Expr> faults;
    if (!in_step) faults.push_back(NotEqual(made(0, calls.size()), made(1, calls.size())));
    for (size_t i = 0; i < calls.size(); ++i) {
      for (size_t j = in_step ? i : 0; j < (in_step ? i + 1 : calls.size()); ++j) {
        const Expr differ = Differ(calls[i], calls[j]);
        if (differ.SameAs(0)) continue;
        faults.push_back(
            And(And(And(enters[0][i], enters[1][j]), Equal(made(0, i), made(1, j))), differ));
      }
    }
    return AnyOf(faults);
  }

  void ReportThroughMatcher(const Calls& calls) {
    const std::vector<int> ranks = {static_cast<int>(RankOf(peers_[0])),
                                    static_cast<int>(RankOf(peers_[1]))};
    const auto values_on = [&](int rank) { return ValuesOn(peers_[rank == ranks[0] ? 0 : 1]); };
    Program program{.communicators = {ranks}};
    for (int rank = 0; rank <= std::ranges::max(ranks); ++rank) {
      for (const int call : std::ranges::count(ranks, rank) > 0 ? calls : Calls()) {
        const CollectiveSpec& spec = layer_.collectives[call];
        if (Evaluate(spec.when, values_on(rank)) == 0) continue;
        program.Add({.kind = Item::Kind::kCollective,
                     .signature = static_cast<uint32_t>(spec.kind),
                     .source = static_cast<uint32_t>(call)});
      }
      program.EndRank();
    }
    program.misfit = [&](std::span<const ItemId> call) -> std::optional<std::pair<ItemId, ItemId>> {
      if (std::ranges::max(call) == kNoItem) return std::nullopt;
      const Expr differ = Differ(static_cast<int>(program.items[call[0]].source),
                                 static_cast<int>(program.items[call[1]].source));
      if (Evaluate(differ, LookupIn(example_)) == 0) return std::nullopt;
      return {{call[0], call[1]}};
    };
    program.locate = [&](int, const Item& item) { return Locate(static_cast<int>(item.source)); };
    program.describe = [&](int rank, const Item& item) {
      const CollectiveSpec& spec = layer_.collectives[item.source];
      return spec.Title() + (spec.tensor ? " of " + spec.tensor->ToString(values_on(rank)) : "") +
             (spec.root ? fmt::format(" with root {}", *Evaluate(*spec.root, values_on(rank)))
                        : "");
    };
    Diagnostics worded;
    ReportMatchFaults(program, Match(program, Pairing::kNamedInOrder), worded);
    if (worded.ok())
      worded.Error(Code::kInternalError,
                   "the solver and the matcher disagree on " + Title(calls[0]));
    Diagnostic& error = context_.out.Add(worded.all()[0]);
    error.message = fmt::format("in the {} of layer {}, {}",
                                kPassNames[static_cast<int>(layer_.collectives[calls[0]].pass)],
                                Quoted(layer_.name), error.message);
    if (error.locations.front().label == error.locations.back().label) error.locations.resize(1);
    if (job_.sizes.ReplicasAlong(AxesOf(group_)) > 1) {
      error.Note("replicas differ in BY_MICROBATCH symbols, and under EXACT sharding in `b` too");
    }
    error.Note(ExampleText(calls))
        .Help(fmt::format(
            "give all members of the {} group the same calls, in one order and with one type; "
            "only the rows of an all-to-all may differ",
            GroupName(group_)));
  }

  const ProofContext& context_;
  const Job& job_;
  const Feed& feed_;
  int index_;
  const LayerSpec& layer_;
  Group group_;
  Phase phase_;
  RankQuery ranks_;
  Peer peers_[2];
  std::vector<Expr> given_;
  Values example_;  // of the last fault found
};

// Returns whether there is no fault.
bool CheckPass(const ProofContext& context, int layer, const std::vector<int>& holders, Phase phase,
               Pass pass) {
  const std::vector<CollectiveSpec>& all = context.job.layers[layer].collectives;
  std::map<Group, std::vector<PeerCheck::Calls>> runs;
  std::optional<Group> previous;
  for (int i = 0; i < std::ssize(all); ++i) {
    if (all[i].pass != pass || !all[i].RunsIn(phase) || !context.job.MayRunInLayer(all[i]))
      continue;
    if (std::exchange(previous, all[i].group) != all[i].group) runs[all[i].group].emplace_back();
    runs[all[i].group].back().push_back(i);
  }
  return std::ranges::all_of(runs, [&](const auto& of_group) {
    PeerCheck check(context, layer, holders, of_group.first, phase);
    PeerCheck::Calls calls;
    for (const PeerCheck::Calls& run : of_group.second)
      calls.insert(calls.end(), run.begin(), run.end());
    return std::ranges::all_of(calls, [&](int call) { return check.CheckValues(call); }) &&
           check.CheckReplicasKeepPace(calls) && check.CheckAgreement(calls) &&
           (of_group.second.size() == 1 ||
            std::ranges::all_of(of_group.second,
                                [&](const auto& run) { return check.CheckRun(run); }));
  });
}

// Both are sound, but are what a forgotten field gives.
void WarnOfDefaults(const ProofContext& context, const v1::Cluster& cluster, int layer) {
  const LayerSpec& spec = context.job.layers[layer];
  const auto warn = [&](Group group, std::string_view effect, std::string help) {
    const auto call = std::ranges::find(spec.collectives, group, &CollectiveSpec::group);
    if (call == spec.collectives.end() || !context.job.MayRunInLayer(*call)) return;
    context.out
        .Warning(Code::kCollectiveMismatch,
                 fmt::format("{} of layer {} {}", call->Title(), Quoted(spec.name), effect))
        .At(LocateInLayer(context.source, layer, spec.name, "collectives",
                          static_cast<int>(call - spec.collectives.begin())))
        .Help(std::move(help));
  };
  if (context.job.sizes.dp == 1) return;
  warn(Group::kWorld, "spans all ranks, those of other replicas too",
       "set its group, which is WORLD by default");
  if (cluster.expert() == 0) {
    warn(Group::kExpert, "has a group of one rank, since cluster.expert is not set",
         "set cluster.expert, to 1 if each replica holds all the experts");
  }
}

}  // namespace

bool MayMakeCall(const ProofContext& context, int layer, int call, int pp_rank, Phase phase) {
  const CollectiveSpec& spec = context.job.layers[layer].collectives[call];
  return spec.when.SameAs(1) ||
         PeerCheck(context, layer, {pp_rank}, spec.group, phase).MayEnter(call);
}

void CheckLayerCollectives(const ProofContext& context, const Plan& plan) {
  const Job& job = context.job;
  std::set<std::string> checked;  // Blocks that are alike are proved, and reported, once.
  for (int layer = 0; layer < std::ssize(job.layers); ++layer) {
    if (job.layers[layer].collectives.empty()) continue;
    const std::vector<int> holders = plan.Holders(job, std::array{layer});
    std::string key = fmt::format("{}", fmt::join(holders, " "));
    for (const v1::Collective& each : plan.model.layers(layer).collectives()) {
      key += fmt::format(",{}:{}", each.ByteSizeLong(), each.SerializeAsString());
    }
    if (!checked.insert(key).second) continue;
    WarnOfDefaults(context, plan.model.cluster(), layer);
    const bool forward_is_sound = CheckPass(context, layer, holders, Phase::kTrain, Pass::kForward);
    if (forward_is_sound && job.eval)
      CheckPass(context, layer, holders, Phase::kEval, Pass::kForward);
    CheckPass(context, layer, holders, Phase::kTrain, Pass::kBackwardInput);
    CheckPass(context, layer, holders, Phase::kTrain, Pass::kBackwardWeight);
  }
}

}  // namespace ppc
