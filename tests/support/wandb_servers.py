"""Stand-ins for W&B's server that keep saved views, and that resume, fork and rewind a run."""

import json

from tests.support.servers import WandbServer


class ViewServer(WandbServer):
    def __init__(self):
        super().__init__()
        self.views = {"nw-nwuserme-w": {"id": "own", "displayName": "Personal workspace", "spec": "{}"}}
        viewer = {"id": "u", "entity": "team", "username": "me", "flags": "{}", "teams": {"edges": []}}
        self.operations |= {"upsertView": self._upsert_view, "allViews": self._find_view}
        self.operations["viewer"] = lambda variables: {"viewer": viewer}

    def _upsert_view(self, given):
        assert given.get("id") == self.views.get(given["name"], {}).get("id"), "it would make a second view"
        view = self.views[given["name"]] = {**given, "id": given["name"]}
        return {"upsertView": {"view": view, "inserted": "id" not in given}}

    def _find_view(self, given):
        edges = [{"node": view} for name, view in self.views.items() if name == given["viewName"]]
        return {"project": {"allViews": {"edges": edges}}}

    def panels(self):
        from wandb_workspaces.workspaces.internal import WorkspaceViewspec

        own, ours = self.views.values()
        assert (own["spec"], ours["type"]) == ("{}", "project-view")
        sections = WorkspaceViewspec.model_validate_json(ours["spec"]).section.panel_bank_config.sections
        return [(section.name, panel.config) for section in sections for panel in section.panels]


class ResumingServer(ViewServer):
    """Remembers one run's summary, and tells a client that resumes where its history ended."""

    def __init__(self):
        super().__init__()
        self.summary = {}
        self.operations = {"RunResumeStatus": self._resume, "rewindRun": self._rewind, **self.operations}

    def answer(self, method, path, headers, body):
        answer = super().answer(method, path, headers, body)
        for line in self.streamed.pop("wandb-summary.json", [])[-1:]:
            self.summary = json.loads(line)
        return answer

    def _resume(self, given):
        bucket = {
            **dict.fromkeys(("id", "name", "displayName"), given["name"]),
            "summaryMetrics": json.dumps(self.summary),
            "historyLineCount": len(self.history),
            "historyTail": json.dumps([json.dumps(row) for row in self.history[-1:]]),
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "config": "{}",
            "tags": [],
            "wandbConfig": json.dumps({"t": 1}),
        }
        entity = {"id": "e", "name": "team"}
        return {
            "model": {
                "id": "p",
                "name": "tests",
                "entity": entity,
                "bucket": bucket if self.history else None,
            }
        }

    def _rewind(self, given):
        self.history = [row for row in self.history if row["_step"] <= given["metricValue"]]
        self.summary = {key: value for row in self.history for key, value in row.items()}
        project = {"id": "p", "name": "tests", "entity": {"id": "e", "name": "team"}}
        run = {**dict.fromkeys(("id", "name", "displayName"), given["runName"]), "config": "{}"}
        return {
            "rewindRun": {"rewoundRun": {**run, "project": project, "historyLineCount": len(self.history)}}
        }
