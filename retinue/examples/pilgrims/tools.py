"""白龙马是队伍对外的唯一通道。换成真的接口时，超时和重试照旧由引擎掌管。"""

from typing import Literal

from retinue import tool

PLACES = {
    "白虎岭": "岭上有个白骨精，会变作村姑和老人。山南有一片桃林。",
    "火焰山": "八百里火焰，寸草不生。山下的庄子有热糕卖。",
    "翠云山": "芭蕉洞里住着铁扇公主。溪边有野果。",
}


@tool("bailongma.travel", effect="read", timeout="15s")
def travel(place: Literal["白虎岭", "火焰山", "翠云山"]) -> str:
    """请白龙马跑一趟，带回那个地方的消息。"""
    return PLACES[place]
