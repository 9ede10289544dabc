"""Watching the arm push: in a browser, live or replayed, and in videos.

`scene` says what is drawn, and `appearance` gives its meshes and colours. `scene_view` draws it in a browser, and
`video` with MuJoCo's renderer. The pages are `demo_page` and `demo_table_page` for `demo`, `replay_page` for `view`,
and `live_process` for the option `--view`, which `live` feeds.
"""
