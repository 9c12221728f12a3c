"""A new file format takes one function and one row of `FORMATS`."""

import json
from xml.etree import ElementTree

import pytest
from support import lines, succeed, tiny

from meshrun.data.readers import text_lines
from meshrun.data.readers.formats import formats
from meshrun.data.readers.formats.table import Source, Table


def open_xml(source: Source) -> Table | None:
    """Reads each child of the root as a row, with its attributes as the columns."""
    root = ElementTree.fromstring("\n".join(line.text for line in source.lines()))
    rows = ((f"item {number}", row.attrib) for number, row in enumerate(root, 1))
    return Table.of("XML", rows)


@pytest.fixture
def xml(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "FORMATS", list(formats.FORMATS))
    formats.FORMATS.append(formats.Format("XML", (".xml",), open_xml))
    rows = "".join(f'<row text="spell: {number}" label="one"/>\n' for number in range(12))
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.xml").write_text(f"<rows>\n{rows}</rows>")
    return tmp_path / "set/train.xml"


def test_its_suffix_counts_everywhere(xml):
    assert formats.has_table_name("a.XML-00000-of-00002.gz")
    assert text_lines.expand(str(xml.parent)) == [str(xml)]


def test_the_commands_read_it(xml, tmp_path):
    said = "as XML: input 'text', target 'label'"
    assert said in succeed("data", str(xml))
    model = tmp_path / "model"
    assert said in succeed(*tiny(model, xml.parent), "--steps=1")
    output = tmp_path / "out.jsonl"
    flags = [f"--input_file={xml}", f"--output_file={output}", "--cpu_devices=1"]
    succeed("predict", f"--model_dir={model}", *flags)
    texts = [json.loads(line)["text"] for line in lines(output)]
    assert texts == [f"spell: {number}" for number in range(12)]
